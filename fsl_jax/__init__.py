"""Few-shot image classification in JAX."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fsl_jax.classifier.estimator import FewShotClassifier

__all__ = ["FewShotClassifier"]


def __getattr__(name: str) -> Any:
    """JAX and scikit-learn are imported on first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fsl_jax.classifier import estimator

    return getattr(estimator, name)
