"""DINOv2's Vision Transformer (Oquab et al., 2023). Layers are named as in its published files."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fsl_jax import ops
from fsl_jax.backbones.base import LARGE_PHOTOS, Backbone, Preprocessing
from fsl_jax.layers import Dense
from fsl_jax.runtime import precision
from fsl_jax.types import Features, Training

POOLING_SHARPNESS = 10.0
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {  # by transformers' names
    "gelu": functools.partial(nn.gelu, approximate=False),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), nn.gelu),
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "relu": nn.relu,
    **dict.fromkeys(("silu", "swish"), nn.silu),
}


class Block(nn.Module):
    """Tokens [B, T, C] -> the same."""

    heads: int
    mlp_ratio: float
    swiglu: bool
    epsilon: float
    dtype: Any
    activation: str

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x += self._scaled(self._attend(nn.LayerNorm(self.epsilon, name="norm1")(x)), 1)
        return x + self._scaled(self._mlp(nn.LayerNorm(self.epsilon, name="norm2")(x)), 2)

    def _attend(self, x: Array) -> Array:
        batch, _, width = x.shape
        query, key, value = (
            self._dense(x, width, f"attention.attention.{name}")
            .reshape(batch, -1, self.heads, width // self.heads)
            .swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        query *= key.shape[-1] ** -0.5
        logits = precision.einsum("bhic,bhjc->bhij", query, key, self.dtype)
        attended = precision.einsum("bhij,bhjc->bhic", jax.nn.softmax(logits), value, self.dtype)
        return self._dense(
            attended.swapaxes(1, 2).reshape(x.shape), width, "attention.output.dense"
        )

    def _mlp(self, x: Array) -> Array:
        width = x.shape[-1]
        hidden = int(width * self.mlp_ratio)
        if not self.swiglu:
            x = ACTIVATIONS[self.activation](self._dense(x, hidden, "mlp.fc1"))
            return self._dense(x, width, "mlp.fc2")
        hidden = (hidden * 2 // 3 + 7) // 8 * 8
        gate, x = jnp.split(self._dense(x, 2 * hidden, "mlp.weights_in"), 2, -1)
        return self._dense(nn.silu(gate) * x, width, "mlp.weights_out")

    def _dense(self, x: Array, width: int, name: str) -> Array:
        return Dense(width, self.dtype, name=name)(x)

    def _scaled(self, x: Array, branch: int) -> Array:
        """LayerScale."""
        return x * self.param(f"layer_scale{branch}.lambda1", nn.initializers.ones, x.shape[-1:])


class DINOv2(Backbone):
    preprocessing: Preprocessing = LARGE_PHOTOS
    width: int = 384
    depth: int = 12
    heads: int = 6
    mlp_ratio: float = 4
    swiglu: bool = False
    patch: int = 14
    grid: int = 37  # the side of the position table
    epsilon: float = 1e-6
    activation: str = "gelu"

    def __call__(self, images: Array, training: Training | None = None) -> Features:
        """The map is the patch tokens. The vector is the class token plus the patches like it.

        Those are mostly the object's, and the sum classifies better than the class token alone.
        """
        class_token, patches = self.tokens(images)
        likeness = jnp.einsum("bc,byxc->byx", ops.normalize(class_token), ops.normalize(patches))
        weights = jax.nn.softmax(POOLING_SHARPNESS * likeness, (1, 2))
        return Features(patches, class_token + jnp.einsum("byx,byxc->bc", weights, patches))

    @nn.compact
    def tokens(self, images: Array) -> tuple[Array, Array]:
        """The last layer's class token [B, C] and patch tokens [B, H, W, C]."""
        window = (self.patch, self.patch)
        name = "embeddings.patch_embeddings.projection"
        embed = functools.partial(nn.Conv, dtype=self.dtype, precision=precision.of(self.dtype))
        x = embed(self.width, window, window, "VALID", name=name)(images)
        batch, rows, columns, _ = x.shape

        init = nn.initializers.normal(0.02)
        class_token = self.param("embeddings.cls_token", init, (1, 1, self.width))
        table = self.param(
            "embeddings.position_embeddings", init, (1, 1 + self.grid**2, self.width)
        )
        x += jnp.einsum(
            "yh,hwc,xw->yxc",
            bicubic_matrix(self.grid, rows),
            table[0, 1:].reshape(self.grid, self.grid, self.width),
            bicubic_matrix(self.grid, columns),
        )
        class_token = jnp.broadcast_to(class_token + table[:, :1], (batch, 1, self.width))
        x = jnp.concatenate([class_token, x.reshape(batch, -1, self.width)], 1)

        options = (
            self.heads,
            self.mlp_ratio,
            self.swiglu,
            self.epsilon,
            self.dtype,
            self.activation,
        )
        for i in range(self.depth):
            x = self.rematerialised(Block)(*options, name=f"encoder.layer.{i}")(x)
        x = nn.LayerNorm(self.epsilon, name="layernorm")(x)
        chex.assert_shape(x, (batch, 1 + rows * columns, self.width))
        return x[:, 0], x[:, 1:].reshape(batch, rows, columns, self.width)

    @property
    def least_size(self) -> int:
        return self.patch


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
