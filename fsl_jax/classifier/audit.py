"""What the examples say when each is left out: accuracy, calibration, and doubtful labels."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fsl_jax.classifier.calibration import softmax

DOUBTFUL = 0.05  # an example that gives its own label less than this may be mislabelled


class Audit(NamedTuple):
    """Of M examples. A class's only one, or one that the network trained on, is not tested."""

    guess: np.ndarray  # [M], its class when left out; -1 if it is not tested
    own_probability: np.ndarray  # [M], of its given label when left out; 1 if it is not tested
    sharpness: np.ndarray  # [1], multiplies the usual scale of the logits

    @classmethod
    def of(
        cls,
        labels: np.ndarray,
        left_out: Iterable[tuple[np.ndarray, np.ndarray]] = (),
        sharpness: float = 1.0,
    ) -> Audit:
        """From some rows and their logits at the usual scale, a few at a time."""
        guess, own_probability = np.full(len(labels), -1), np.ones(len(labels))
        for rows, logits in left_out:
            guess[rows] = logits.argmax(1)
            own_probability[rows] = softmax(sharpness * logits)[np.arange(len(rows)), labels[rows]]
        return cls(guess, own_probability, np.array([sharpness]))
