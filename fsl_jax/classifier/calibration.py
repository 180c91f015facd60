"""Scores -> probabilities that mean what they say."""

import numpy as np

MOST_CALIBRATING = 2000  # examples; more do not move one number
MOST_LOGITS = 2**21  # of those examples together


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(float) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(log_softmax(logits))


def stride(examples: int, classes: int) -> int:
    """One in so many examples is enough to calibrate on."""
    return -(-examples // min(MOST_CALIBRATING, MOST_LOGITS // classes))


def fit_sharpness(logits: np.ndarray, labels: np.ndarray, known: bool) -> float:
    """Temperature scaling (Guo et al., 2017), with a log-normal prior around 1.

    A few examples that are all right would ask for certainty. Where the usual scale is `known`,
    a narrow prior prevents that; elsewhere one imagined mistake does (Platt, 1999).
    """
    from scipy.optimize import minimize_scalar  # slow to import, and saved models skip this

    prior_width, mistakes = (0.4, 0) if known else (2.0, 1)

    def loss(log_sharpness: float) -> float:
        log_p = log_softmax(np.exp(log_sharpness) * logits)
        likelihood = log_p[np.arange(len(labels)), labels].sum() + mistakes * log_p.mean()
        return float((log_sharpness / prior_width) ** 2 / 2 - likelihood)

    return float(np.exp(minimize_scalar(loss, bounds=(-12, 12), method="bounded").x))
