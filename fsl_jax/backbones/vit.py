"""Vision Transformers: the plain one (Dosovitskiy et al., 2021), DINOv2 and SigLIP's."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fsl_jax import ops
from fsl_jax.backbones.base import LARGE_PHOTOS, Preprocessing
from fsl_jax.backbones.transformer import AttentionPool, Transformer
from fsl_jax.runtime import precision
from fsl_jax.types import Features, Training

POOLING_SHARPNESS = 10.0
NORMAL = nn.initializers.normal(0.02)


class ViT(Transformer):
    """Its vector is the class token, and its map the patch tokens."""

    preprocessing: Preprocessing = LARGE_PHOTOS
    layer_scale: bool = False
    patch: int = 14
    grid: int = 37  # the side of the position table
    registers: int = 0  # tokens of no place, which keep the patches clean (Darcet et al., 2024)

    def __call__(self, images: Array, training: Training | None = None) -> Features:
        vector, patches = self.tokens(images)
        return Features(patches, vector)

    @nn.compact
    def tokens(self, images: Array) -> tuple[Array, Array]:
        """The last layer's class token [B, C] and patch tokens [B, H, W, C]."""
        shape = (1, 1 + self.grid**2, self.width)
        table = self.param("embeddings.position_embeddings", NORMAL, shape)
        patches = self.embed(images, table[0, 1:])
        first = self.param("embeddings.cls_token", NORMAL, (1, 1, self.width)) + table[:, :1]
        if self.registers:
            shape = (1, self.registers, self.width)
            first = jnp.hstack([first, self.param("embeddings.register_tokens", NORMAL, shape)])
        first, patches = self.attend(first.repeat(len(images), 0), patches)
        return first[:, 0], patches

    @nn.nowrap
    def attend(self, first: Array, patches: Array) -> tuple[Array, Array]:
        """Tokens [B, T, C] and patches [B, H, W, C] -> what the blocks make of both.

        It notes the patches' `detail`. The last block keeps what a patch is part of, and earlier
        ones what it looks like, so a scratch shows best in their sum.
        """
        x, earlier = self.encode(jnp.hstack([first, jax.lax.collapse(patches, 1, 3)]))
        count = first.shape[1]
        detail = ops.normalize(x[:, count:]) + ops.normalize(earlier[:, count:])
        self.sow("intermediates", "detail", detail.reshape(patches.shape))
        return x[:, :count], x[:, count:].reshape(patches.shape)

    @nn.nowrap
    def embed(self, images: Array, table: Array) -> Array:
        """The patches [B, H, W, C], plus a table of positions [grid * grid, C] resized to them."""
        chex.assert_shape(table, (self.grid**2, self.width))
        window, name = (self.patch, self.patch), "embeddings.patch_embeddings.projection"
        exactness = {"dtype": self.dtype, "precision": precision.of(self.dtype)}
        x = nn.Conv(self.width, window, window, "VALID", name=name, **exactness)(images)
        table = table.reshape(self.grid, self.grid, self.width)
        if self.registers:  # that code resizes with antialiasing, and hence with Pillow's kernel
            return x + jax.image.resize(table, x.shape[1:], "cubic")
        rows, columns = (bicubic_matrix(self.grid, size) for size in x.shape[1:3])
        return x + jnp.einsum("yh,hwc,xw->yxc", rows, table, columns)

    @property
    def least_size(self) -> int:
        return self.patch


class DINOv2(ViT):
    """Oquab et al. (2023)."""

    layer_scale: bool = True

    def __call__(self, images: Array, training: Training | None = None) -> Features:
        """The vector is the class token plus the patches like it.

        Those are mostly the object's, and the sum classifies better than the class token alone.
        """
        class_token, patches = self.tokens(images)
        likeness = jnp.einsum("bc,byxc->byx", ops.normalize(class_token), ops.normalize(patches))
        weights = jax.nn.softmax(POOLING_SHARPNESS * likeness, (1, 2))
        return Features(patches, class_token + jnp.einsum("byx,byxc->bc", weights, patches))


class SigLIP(ViT):
    """The image tower of Zhai et al. (2023) and Tschannen et al. (2025). It has no class token."""

    @nn.compact
    def tokens(self, images: Array) -> tuple[Array, Array]:
        """The pooled vector [B, C], which lies near the text's that describes it, and the map."""
        table = self.param("embeddings.position_embeddings", NORMAL, (self.grid**2, self.width))
        _, patches = self.attend(jnp.zeros((len(images), 0, self.width)), self.embed(images, table))
        return self.block(AttentionPool, "head")(jax.lax.collapse(patches, 1, 3)), patches


def bicubic_matrix(length: int, size: int) -> np.ndarray:
    """Weights [size, length] of PyTorch's bicubic interpolation.

    `jax.image.resize` has another kernel (a = -0.5) and another rule at the edges.
    """
    a = -0.75
    target = (np.arange(size)[:, None] + 0.5) * length / size - 0.5
    taps = np.floor(target).astype(int) + np.arange(-1, 3)
    d = np.abs(target - taps)
    weights = np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d - 1) * (d - 2) ** 2)
    return np.einsum("st,stl->sl", weights, np.eye(length)[taps.clip(0, length - 1)])
