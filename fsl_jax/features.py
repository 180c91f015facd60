"""Images -> tokens: one vector, the feature map, or SSFormers' patch pyramid."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fsl_jax.backbones import Backbone
from fsl_jax.resample import enlarge, resize, resize_matrix
from fsl_jax.types import Training

KINDS = ("vector", "map", "pyramid")
PIXEL_MEAN = (0.485, 0.456, 0.406)
PIXEL_STD = (0.229, 0.224, 0.225)
TEST_PATCH_RATIO = 2.0
TRAIN_PATCH_RATIOS = (1.0, 3.0)


def patch_edges(length: int, grid: int, ratio: Array | float) -> tuple[Array, Array]:
    """Where a grid's patches start and stop along one side. `ratio` enlarges each cell."""
    cell = length // grid
    centres = cell // 2 + cell * jnp.arange(grid)
    reach = jnp.maximum(jnp.int32(length / grid * ratio) // 2, 1)
    return jnp.maximum(centres - reach, 0), jnp.minimum(centres + reach, length)


def patch_pyramid(image: Array, key: Array | None, grids: tuple[int, ...], size: int) -> Array:
    """A square image [L, L, 3] -> patches [P, size, size, 3], row by row, grid after grid.

    With a key, as in training, each grid draws its own ratio.
    """
    length = len(image)
    chex.assert_shape(image, (length, length, 3))
    ratios = jnp.full(len(grids), TEST_PATCH_RATIO)
    if key is not None:
        ratios = jax.random.uniform(key, ratios.shape, float, *TRAIN_PATCH_RATIOS)
    patches = []
    for grid, ratio in zip(grids, ratios, strict=True):
        weights = resize_matrix(*patch_edges(length, grid, ratio), length, size)
        cut = jnp.einsum("iyh,hwc,jxw->ijyxc", weights, image, weights)
        patches.append(cut.reshape(grid * grid, size, size, 3))
    return jnp.concatenate(patches)


class Encoder(nn.Module):
    """Images [B, L, L, 3] with values from 0 to 255 -> tokens [B, P, C]."""

    backbone: Backbone
    kind: str = "vector"
    size: int = 84  # the side of what the backbone sees: the image, or each patch
    grids: tuple[int, ...] = (4, 2)
    flip_patches: bool = True  # at random, in training
    frozen: bool = False  # the backbone keeps its weights and its BatchNorm statistics

    @nn.compact
    def __call__(self, images: Array, training: Training | None = None) -> Array:
        chex.assert_shape(images, (None, None, None, 3))
        if self.backbone.published and self.kind != "pyramid" and images.shape[1] < self.size:
            images = jax.vmap(lambda image: enlarge(image, self.size))(images)
        x = (images / jnp.float32(255) - jnp.array(PIXEL_MEAN)) / jnp.array(PIXEL_STD)
        if self.kind == "pyramid":
            x, training = self._cut_patches(x, training)
        else:
            x = jax.vmap(lambda image: resize(image, self.size))(x)
        features = self.backbone(x, None if self.frozen else training)
        tokens = features.map if self.kind == "map" else features.vector
        return tokens.reshape(len(images), -1, tokens.shape[-1])

    def _cut_patches(self, x: Array, training: Training | None) -> tuple[Array, Training | None]:
        """Each patch goes through the backbone as an image of its own: [BP, size, size, 3]."""
        cut = jax.vmap(lambda image, key: patch_pyramid(image, key, self.grids, self.size))
        if training is None:
            return jax.lax.collapse(cut(x, None), 0, 2), None
        count = sum(grid * grid for grid in self.grids)
        keys = jax.vmap(lambda key: jax.random.split(key, 2 + count))(training.key)
        patches = cut(x, keys[:, 0])
        if self.flip_patches:
            flip = jax.vmap(lambda key: jax.random.bernoulli(key, shape=(count, 1, 1, 1)))
            patches = jnp.where(flip(keys[:, 1]), patches[:, :, :, ::-1], patches)
        real = None if training.real is None else jnp.repeat(training.real, count)
        return jax.lax.collapse(patches, 0, 2), training.replace(key=keys[:, 2:].ravel(), real=real)

    @nn.nowrap
    def input_size(self, stored_size: int) -> int:
        """The side at which augmentation should hand images over, so that none is resized twice."""
        if self.kind == "pyramid":
            return stored_size
        return min(stored_size, self.size) if self.backbone.published else self.size
