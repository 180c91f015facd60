"""Cropping and resizing as two matrix products, so that a box can vary under jit.

The products are exact: rounded weights leave a fine grid on the image, which a network sees.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from fsl_jax.runtime import precision


def resize_matrix(start: Array | float, stop: Array | float, length: int, size: int) -> Array:
    """Weights [..., size, length] that crop [start, stop) and resize it to `size`.

    This is Pillow's bilinear filter: it antialiases, and reads nothing outside the box.
    """
    start, stop = (jnp.asarray(edge, jnp.float32)[..., None, None] for edge in (start, stop))
    step = (stop - start) / size
    target = start + (jnp.arange(size)[:, None] + 0.5) * step
    source = jnp.arange(length) + 0.5
    weights = jnp.maximum(1 - jnp.abs(source - target) / jnp.maximum(step, 1), 0)
    weights *= (source + 0.5 > start) & (source - 0.5 < stop)
    return weights / weights.sum(-1, keepdims=True)


@precision.exact
def enlarge(image: Any, size: int) -> Any:
    """[H, W, 3] from 0 to 255, in NumPy or JAX -> float [size, size, 3], by Lanczos' 5 lobes.

    To a network trained on large photos, the creases that shorter filters leave are texture.
    """
    rows, columns = (_lanczos_matrix(length, size) for length in image.shape[:2])
    tall = (rows @ image.reshape(len(image), -1)).reshape(size, -1, 3)
    return (columns @ tall).clip(0, 255)


def _lanczos_matrix(length: int, size: int, lobes: int = 5) -> np.ndarray:
    offsets = np.arange(length) + 0.5 - (np.arange(size)[:, None] + 0.5) * length / size
    weights = np.sinc(offsets) * np.sinc(offsets / lobes) * (np.abs(offsets) < lobes)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@precision.exact
def resample(image: Array, rows: Array, columns: Array) -> Array:
    """image [H, W, 3], rows [h, H], columns [w, W] -> [h, w, 3]."""
    return jnp.einsum("yh,hwc,xw->yxc", rows, image, columns)


def resize(image: Array, size: int, crop: float = 1.0) -> Array:
    """The central share `crop` of each side, at `size`."""
    if image.shape[:2] == (size, size) and crop == 1:
        return image
    margins = ((length * (1 - crop) / 2, length) for length in image.shape[:2])
    rows, columns = (resize_matrix(cut, length - cut, length, size) for cut, length in margins)
    return resample(image, rows, columns)
