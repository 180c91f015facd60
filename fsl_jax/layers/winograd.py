"""A 3 x 3 convolution by Winograd's algorithm (Lavin and Gray, 2016), in float32.

A tile of m x m results is A^T [(G k G^T) * (B^T x B)] A. That takes (m + 2)^2 products for each
pair of channels where the definition takes 9 m^2: a quarter as many at m = 4.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fsl_jax.runtime import precision

POINTS = {  # for each m, where the polynomials are evaluated. These keep the rounding error low.
    2: (0, 1, -1),
    3: (0, 1, -1, 2),
    4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2),
}


class Transforms(NamedTuple):
    input: np.ndarray  # B^T [m + 2, m + 2]
    kernel: np.ndarray  # G [m + 2, 3]
    output: np.ndarray  # A^T [m, m + 2]


@functools.cache
def transforms(m: int) -> Transforms:
    """Toom and Cook's construction, with infinity as the last point."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS[m], terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(m + 2)).round(12)
    return Transforms(interpolation.T, evaluation(3), evaluation(m).T)


def products(height: int, width: int, m: int) -> int:
    """For one image and one pair of channels."""
    return (m + 2) ** 2 * math.ceil(height / m) * math.ceil(width / m)


def best_tile(height: int, width: int) -> int:
    return min(POINTS, key=functools.partial(products, height, width))


def transformed_kernel(kernel: Array, m: int) -> Array:
    """[3, 3, I, O] -> [T, I, O], where T = (m + 2)^2."""
    return _along_taps(_both_sides(m), lax.collapse(kernel, 0, 2))


def convolve(x: Array, transformed: Array, m: int) -> Array:
    """x [B, H, W, I] and a `transformed_kernel` -> [B, H, W, O]."""
    batch, height, width, _ = x.shape
    b, _, a = transforms(m)
    y = _products(_tiles(x, b, m), transformed)
    y = _mix(a, _parts(_mix(a, _parts(y), into=4)), into=2)  # [B, rows, m, columns, m, O]
    return y.reshape(batch, m * y.shape[1], m * y.shape[3], -1)[:, :height, :width]


def one_tile(x: Array, kernel: Array) -> Array:
    """Without padding, and with the positions first: [m + 2, m + 2, ..., I] -> [m, m, ..., O]."""
    m = len(x) - 2
    b, _, a = transforms(m)
    y = _products(_mix(b, _parts(_mix(b, _parts(x), into=1))), transformed_kernel(kernel, m))
    return _mix(a, _parts(_mix(a, _parts(y), into=1)))


def transformed_gradient(x: Array, gradient: Array, m: int) -> Array:
    """x [B, H, W, I] and the result's gradient [B, H, W, O] -> that of the `transformed_kernel`."""
    inputs, outputs = _tiles(x, transforms(m).input, m), _tiles(gradient, transforms(m).output.T, m)
    return precision.einsum("tni,tno->tio", _flat(inputs), _flat(outputs), x.dtype)


def kernel_gradient(transformed: Array, m: int) -> Array:
    """The transpose of `transformed_kernel`: [T, I, O] -> [3, 3, I, O]."""
    return _along_taps(_both_sides(m).T, transformed).reshape(3, 3, *transformed.shape[1:])


def _both_sides(m: int) -> np.ndarray:
    """k -> G k G^T as one matrix [T, 9], with the columns' transform first, as in `_tiles`."""
    g = transforms(m).kernel
    return np.einsum("ai,bj->baij", g, g).reshape(-1, 9)


def _along_taps(matrix: np.ndarray, taps: Array) -> Array:
    return precision.einsum("st,tio->sio", jnp.asarray(matrix), taps, taps.dtype)


def _tiles(x: Array, matrix: np.ndarray, m: int) -> Array:
    """Cut a tile every m pixels, and transform it: [m + 2, m + 2, B, rows, columns, C]."""
    side = matrix.shape[1]
    edge = (side - m) // 2
    x = jnp.pad(x, ((0, 0), *((edge, edge + -length % m) for length in x.shape[1:3]), (0, 0)))
    for axis in (1, 3):  # the first pass puts an axis in front of the columns'
        last = x.shape[axis] - side
        x = _mix(matrix, [lax.slice_in_dim(x, i, i + last + 1, m, axis) for i in range(side)])
    return x


def _products(tiles: Array, transformed: Array) -> Array:
    """[m + 2, m + 2, ..., I] and [T, I, O] -> [m + 2, m + 2, ..., O]."""
    y = precision.einsum("tni,tio->tno", _flat(tiles), transformed, tiles.dtype)
    return y.reshape(*tiles.shape[:-1], -1)


def _flat(tiles: Array) -> Array:
    return tiles.reshape(len(tiles) ** 2, -1, tiles.shape[-1])


def _parts(x: Array) -> list[Array]:
    return [lax.index_in_dim(x, i, keepdims=False) for i in range(len(x))]


def _mix(matrix: np.ndarray, parts: Sequence[Array], into: int = 0) -> Array:
    """`matrix @ parts`, stacked along `into`. XLA makes one pass of it, and skips the zeros."""

    def combined(weights: np.ndarray) -> Array:
        pairs = zip(weights.astype(np.float32), parts, strict=True)
        return functools.reduce(lax.add, (x if w == 1 else lax.mul(x, w) for w, x in pairs if w))

    return jnp.stack([combined(weights) for weights in matrix], into)
