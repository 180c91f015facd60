"""Images -> tokens: one vector, the feature map, or SSFormers' patch pyramid."""

from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fsl_jax.backbones import preprocessing_of
from fsl_jax.errors import UserError
from fsl_jax.model.patches import PATCH_RATIO, patch_pyramid
from fsl_jax.ops.resample import enlarge, resize
from fsl_jax.types import Features, Training


class Encoder(nn.Module):
    """Images [B, L, L, 3] with values from 0 to 255 -> float32 tokens [B, P, C]."""

    backbone: nn.Module
    kind: str = "vector"
    size: int = 84  # the side of what the backbone sees: the image, or each patch
    grids: tuple[int, ...] = (4, 2)
    patch_ratio: float = PATCH_RATIO
    flip_patches: bool = True  # at random, in training
    mirror: bool = False  # at inference, average each token with its mirror image's
    frozen: bool = False  # the backbone keeps its weights and its BatchNorm statistics
    mean: tuple[float, ...] = ()  # these two take the place of the backbone's own
    std: tuple[float, ...] = ()
    crop: float = 1.0  # the central share of an image's side that is kept
    blocks: int | None = None  # for a learner: stop after so many, and give their map

    @nn.compact
    def __call__(self, images: Array, training: Training | None = None) -> Array:
        chex.assert_shape(images, (None, None, None, 3))
        pixels = preprocessing_of(self.backbone)
        if self.enlarges and self.kind != "pyramid" and images.shape[1] < self.size:
            images = jax.vmap(lambda image: enlarge(image, self.size))(images)
        mean, std = jnp.array(self.mean or pixels.mean), jnp.array(self.std or pixels.std)
        x = (images / jnp.float32(255) - mean) / std
        if self.kind == "pyramid":
            x, training = self._cut_patches(x, training)
        else:
            x = jax.vmap(lambda image: resize(image, self.size, self.crop))(x)
        training = None if self.frozen else training
        if self.blocks is not None:
            x = self.backbone(x, training, range(self.blocks)) if self.blocks else x
            return jax.lax.collapse(x.astype(jnp.float32), 1, 3)
        features = _as_features(self.backbone(x, training), x)
        if self.mirror and training is None:
            other = _as_features(self.backbone(x[:, :, ::-1], None), x)
            other = other._replace(map=other.map[:, :, ::-1])
            features = jax.tree.map(lambda one, two: (one + two) / 2, features, other)
        self.sow("intermediates", "map", features.map)
        tokens = features.map if self.kind == "map" else features.vector
        return tokens.reshape(len(images), -1, tokens.shape[-1])

    def _cut_patches(self, x: Array, training: Training | None) -> tuple[Array, Training | None]:
        """Each patch goes through the backbone as an image of its own: [BP, size, size, 3]."""
        cut = jax.vmap(
            lambda image, key: patch_pyramid(image, key, self.grids, self.size, self.patch_ratio)
        )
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

    @property
    def dtype(self) -> Any:
        """The type of the backbone's operands. A module without that field counts as float32."""
        return getattr(self.backbone, "dtype", jnp.float32)

    @property
    def enlarges(self) -> bool:
        """Whether small images should arrive at their own size, for the backbone's filter."""
        return preprocessing_of(self.backbone).filter == "lanczos"

    @nn.nowrap
    def input_size(self, stored_size: int) -> int:
        """The side at which augmentation should hand images over, so that none is resized twice."""
        if self.kind == "pyramid":
            return stored_size
        return min(stored_size, self.size) if self.enlarges else round(self.size / self.crop)

    @nn.nowrap
    def input_like(self, count: int, size: int) -> jax.ShapeDtypeStruct:
        """The form of `count` stored images of this side."""
        return jax.ShapeDtypeStruct((count, size, size, 3), jnp.uint8)


class Given(Encoder):
    """Features [B, P, C] that were computed before -> tokens."""

    backbone: Any = None
    frozen: bool = True
    shape: tuple[int, ...] = ()  # [P, C]

    @nn.compact
    def __call__(self, images: Array, training: Training | None = None) -> Array:
        chex.assert_shape(images, (None, *self.shape))
        tokens = jnp.asarray(images, jnp.float32)
        return tokens.mean(1, keepdims=True) if self.kind == "vector" else tokens

    @nn.nowrap
    def input_like(self, count: int, size: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count, *self.shape), jnp.float32)


def _as_features(result: Array | Features, images: Array) -> Features:
    """A backbone's result in float32. A plain map's vector is its mean."""
    feature_map = result.map if isinstance(result, Features) else result
    shape: tuple[int, ...] = getattr(feature_map, "shape", ())
    if len(shape) != 4 or shape[0] != len(images):
        raise UserError(
            "A backbone must return a map [images, height, width, channels], and this one gave "
            f"{shape or type(result).__name__} for {images.shape}. Return a vector x as "
            "x[:, None, None]."
        )
    if 0 in shape:
        raise UserError(
            f"The backbone leaves no map of {images.shape[1]} pixels. Raise features.size."
        )
    feature_map = feature_map.astype(jnp.float32)
    vector = result.vector if isinstance(result, Features) else feature_map.mean((1, 2))
    if vector.shape != (shape[0], shape[3]):
        raise UserError(f"A backbone's vector {vector.shape} must be as wide as its map {shape}.")
    return Features(feature_map, vector.astype(jnp.float32))
