"""SSFormers' patch pyramid (section 4.1 of its paper)."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from fsl_jax.ops.resample import resize_matrix
from fsl_jax.runtime import precision

PATCH_RATIO = 2.0  # of a patch's side to its cell's


def patch_edges(length: int, grid: int, ratio: Array | float) -> tuple[Array, Array]:
    """Where a grid's patches start and stop along one side. `ratio` enlarges each cell."""
    cell = length // grid
    centres = cell // 2 + cell * jnp.arange(grid)
    reach = jnp.maximum(jnp.int32(length / grid * ratio) // 2, 1)
    return jnp.maximum(centres - reach, 0), jnp.minimum(centres + reach, length)


@precision.exact
def patch_pyramid(
    image: Array, key: Array | None, grids: tuple[int, ...], size: int, ratio: float = PATCH_RATIO
) -> Array:
    """A square image [L, L, 3] -> patches [P, size, size, 3], row by row, grid after grid.

    With a key, as in training, each grid draws its own ratio, within half of this one.
    """
    length = len(image)
    chex.assert_shape(image, (length, length, 3))
    ratios = jnp.full(len(grids), ratio)
    if key is not None:
        ratios = jax.random.uniform(key, ratios.shape, float, 0.5 * ratio, 1.5 * ratio)
    patches = []
    for grid, own in zip(grids, ratios, strict=True):
        weights = resize_matrix(*patch_edges(length, grid, own), length, size)
        cut = jnp.einsum("iyh,hwc,jxw->ijyxc", weights, image, weights)
        patches.append(cut.reshape(grid * grid, size, size, 3))
    return jnp.concatenate(patches)
