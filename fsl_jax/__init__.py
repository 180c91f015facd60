"""Few-shot image classification in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fsl_jax.classifier.estimator import FewShotClassifier
    from fsl_jax.experiment.on_features import evaluate_features

__all__ = ["FewShotClassifier", "evaluate_features"]
_MODULES = {
    "FewShotClassifier": "classifier.estimator",
    "evaluate_features": "experiment.on_features",
}


def __getattr__(name: str) -> Any:
    """JAX and scikit-learn are imported on first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
