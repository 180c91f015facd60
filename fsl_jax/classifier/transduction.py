"""Letting the photos of one call inform each other, however unevenly they fall into the classes."""

import numpy as np

from fsl_jax.classifier.calibration import softmax
from fsl_jax.classifier.examples import unit
from fsl_jax.errors import UserError

MOST_BYTES = 2e9
SHARE_STEPS, MEAN_STEPS = 20, 10
SHARPNESS = 10.0  # of the cosines with the classes' means


def shares(probabilities: np.ndarray) -> np.ndarray:
    """Each class's share [N] of the photos [Q, N], by EM (Saerens et al., 2002).

    A classifier's own mistakes look like skew. So the less sure it is, the less skew counts.
    """
    count, ways = probabilities.shape
    found = np.full(ways, 1 / ways)
    for _ in range(SHARE_STEPS):
        counts = found * ((1 / (probabilities @ found)) @ probabilities)
        found = (counts + 0.5) / (count + 0.5 * ways)
    skew = (ways * found @ found - 1) ** 2 / max(ways - 1, 1)
    mistakes = 1 / probabilities.max(1).mean() - 1  # for each right answer
    belief = skew / (skew + mistakes**2 + 1e-12)
    return belief * found + (1 - belief) / ways


def refined(
    probabilities: np.ndarray,
    photos: np.ndarray,
    examples: np.ndarray,
    labels: np.ndarray,
    clustered: float,
) -> np.ndarray:
    """Soft k-means (Ren et al., 2018) under the estimated shares, with each photo left out.

    Args:
        probabilities: Of each photo alone, [Q, N].
        photos: Their unit vectors [Q, C].
        examples: The examples' [M, C].
        labels: Their classes [M].
        clustered: From 0 to 1, how far photos that are alike as wholes share a class.
    """
    prior, own = np.log(shares(probabilities)), np.log(probabilities + 1e-30)
    counts = np.bincount(labels, minlength=len(prior))
    centre = np.average(examples, 0, 1 / counts[labels]) if counts.astype(bool).sum() > 1 else 0
    photos, known = unit(photos - centre), np.zeros((len(prior), photos.shape[1]), np.float32)
    np.add.at(known, labels, unit(examples - centre))
    p = softmax(own + prior)
    for _ in range(MEAN_STEPS):
        sums = known + p.T @ photos
        dots = photos @ sums.T
        lengths = np.sqrt(((sums * sums).sum(1) - 2 * p * dots + p * p).clip(min=1e-2))
        p = softmax(own + prior + clustered * (SHARPNESS * (dots - p) / lengths - own / 2))
    return p


def check_size(photos: int, bytes_each: float) -> None:
    if photos > (most := int(MOST_BYTES / bytes_each)):
        raise UserError(
            f"With this model and these classes, transduction takes up to {most:,} photos at once, "
            f"not {photos:,}. Classify them in parts, or without transduction."
        )
