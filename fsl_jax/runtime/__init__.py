"""The machine: devices and processes, precision, caches, the console and signals.

Importing this package does not import JAX, so that `fsl-jax --help` answers at once.
"""

from fsl_jax.runtime.memory import reuse_freed_memory

__all__ = ["reuse_freed_memory"]
