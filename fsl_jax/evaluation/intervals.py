"""How far a mean accuracy can be trusted."""

import math

import numpy as np


def mean_and_interval(values: np.ndarray) -> tuple[float, float]:
    """The mean over episodes, and the half-width of its 95% interval."""
    spread = values.std(ddof=1) if len(values) > 1 else 0.0
    return float(values.mean()), float(1.96 * spread / math.sqrt(len(values)))
