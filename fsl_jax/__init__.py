"""Few-shot image classification in JAX."""
