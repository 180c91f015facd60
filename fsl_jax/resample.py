"""Cropping and resizing as two matrix products, so that a box can vary under jit."""

import jax.numpy as jnp
from jax import Array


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


def resample(image: Array, rows: Array, columns: Array) -> Array:
    """image [H, W, 3], rows [h, H], columns [w, W] -> [h, w, 3]."""
    return jnp.einsum("yh,hwc,xw->yxc", rows, image, columns)


def resize(image: Array, size: int) -> Array:
    height, width, _ = image.shape
    if (height, width) == (size, size):
        return image
    rows, columns = (resize_matrix(0, length, length, size) for length in (height, width))
    return resample(image, rows, columns)
