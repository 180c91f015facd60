"""A second look at the object in a panorama, or at one that is small in a large photo.

Squeezed whole into the network's square, it would be a few patches among hundreds.
"""

import math

import jax
import numpy as np
from jax import Array

from fsl_jax import ops
from fsl_jax.data.readers.images import Box
from fsl_jax.runtime import precision

LEAST_ASPECT, LEAST_SIDES = 3.0, 2.5  # a photo that is longer, or has so many times the pixels
LEAST_SHARE = 0.6  # of all that stands out, which the object must be
# The most of the photo that a box takes, and the most salience of its ground beside the object's.
LIMITS, PANORAMA_LIMITS = (0.12, 0.62), (0.4, 0.8)
TIGHTNESS = 0.8
CLOSE_SHARE = 0.85  # of the vector


def may_help(width: int, height: int, size: int) -> bool:
    long, short = max(width, height), min(width, height)
    return bool(short) and (long >= LEAST_SIDES * size or long >= LEAST_ASPECT * short)


def salience(patches: np.ndarray) -> np.ndarray:
    """[G * G, D] -> [G, G]: how unlike most of the picture each patch is."""
    cosines = np.asarray(_cosines(patches))
    return 1 - np.quantile(cosines, 0.75, 1).reshape(math.isqrt(len(patches)), -1)


@jax.jit
@precision.exact
def _cosines(patches: Array) -> Array:
    """Not by NumPy, whose threads would then spin on the cores that embed the next photo."""
    return ops.cosine(x := patches.astype(np.float32), x)


def object_box(patches: np.ndarray, width: int, height: int) -> Box | None:
    """A square around the one thing that stands out, if that is a small part of the photo."""
    from scipy import ndimage

    if len(patches) < 36:
        return None
    values = salience(patches)
    is_long = max(width, height) >= LEAST_ASPECT * min(width, height)
    most_area, most_ground = PANORAMA_LIMITS if is_long else LIMITS
    ground, peak = np.median(values), ndimage.uniform_filter(values, 2).max()
    excess = (values - (ground + peak) / 2).clip(min=0)
    parts, count = ndimage.label(excess > 0)
    masses = np.bincount(parts.ravel(), excess.ravel())
    if not count or ground > most_ground * peak or masses.max() < LEAST_SHARE * masses.sum():
        return None
    # The network spreads an object over the patches around it, so its outline would be too wide.
    weights = np.where(parts == masses.argmax(), excess, 0).ravel()
    places = (np.indices(values.shape)[::-1].reshape(2, -1) + 0.5) / len(values)
    centre, sides = np.average(places, 1, weights), np.array([width, height])
    variance = np.average((places - centre[:, None]) ** 2, 1, weights)
    extent = np.sqrt(12 * variance + len(values) ** -2)  # of an even box with that variance
    lengths = np.minimum(TIGHTNESS * (extent * sides).max() / sides, 1)
    if lengths.prod() > most_area:
        return None
    left, top = (centre - lengths / 2).clip(0, 1 - lengths).tolist()
    return left, top, left + lengths[0], top + lengths[1]


def mixed(whole: np.ndarray, close: np.ndarray) -> np.ndarray:
    """The tokens [P, C] of both looks -> the photo's. Its surroundings keep a say."""
    return (1 - CLOSE_SHARE) * whole + CLOSE_SHARE * close
