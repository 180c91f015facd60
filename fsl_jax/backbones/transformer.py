"""The layers that all transformers here share. They are named as in DINOv2's published files."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fsl_jax.backbones.base import Backbone
from fsl_jax.layers import Dense
from fsl_jax.runtime import precision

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
    layer_scale: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        normed = nn.LayerNorm(self.epsilon, name="norm1")(x)
        x += self._scaled(self._attend(normed, normed), 1)
        return x + self._scaled(self._mlp(nn.LayerNorm(self.epsilon, name="norm2")(x)), 2)

    def _attend(self, asking: Array, x: Array) -> Array:
        """What each of the tokens `asking` [B, A, C] gathers from `x` [B, T, C]."""
        batch, _, width = x.shape
        query, key, value = (
            self._dense(tokens, width, f"attention.attention.{name}")
            .reshape(batch, -1, self.heads, width // self.heads)
            .swapaxes(1, 2)
            for name, tokens in {"query": asking, "key": x, "value": x}.items()
        )
        query *= key.shape[-1] ** -0.5
        logits = precision.einsum("bhic,bhjc->bhij", query, key, self.dtype)
        attended = precision.einsum("bhij,bhjc->bhic", jax.nn.softmax(logits), value, self.dtype)
        return self._dense(
            attended.swapaxes(1, 2).reshape(asking.shape), width, "attention.output.dense"
        )

    def _mlp(self, x: Array) -> Array:
        width = x.shape[-1]
        hidden = int(width * self.mlp_ratio + 1e-6)  # the ratio may be a quotient of two widths
        if not self.swiglu:
            x = ACTIVATIONS[self.activation](self._dense(x, hidden, "mlp.fc1"))
            return self._dense(x, width, "mlp.fc2")
        hidden = (hidden * 2 // 3 + 7) // 8 * 8
        gate, x = jnp.split(self._dense(x, 2 * hidden, "mlp.weights_in"), 2, -1)
        return self._dense(nn.silu(gate) * x, width, "mlp.weights_out")

    def _dense(self, x: Array, width: int, name: str) -> Array:
        return Dense(width, self.dtype, name=name)(x)

    def _scaled(self, x: Array, branch: int) -> Array:
        if not self.layer_scale:
            return x
        return x * self.param(f"layer_scale{branch}.lambda1", nn.initializers.ones, x.shape[-1:])


class AttentionPool(Block):
    """Tokens [B, T, C] -> [B, C]: what one learned token gathers from them."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        probe = self.param("probe", nn.initializers.normal(0.02), (1, 1, x.shape[-1]))
        x = self._attend(jnp.broadcast_to(probe, (len(x), 1, x.shape[-1])), x)
        return (x + self._mlp(nn.LayerNorm(self.epsilon, name="norm2")(x)))[:, 0]


class Transformer(Backbone):
    """A stack of blocks, under a last LayerNorm. The defaults are DINOv2-small's."""

    width: int = 384
    depth: int = 12
    heads: int = 6
    mlp_ratio: float = 4
    swiglu: bool = False
    epsilon: float = 1e-6
    activation: str = "gelu"
    layer_scale: bool = True

    @nn.nowrap
    def encode(self, x: Array) -> tuple[Array, Array]:
        """The last tokens, and those after three quarters of the blocks."""
        each = [x]
        for i in range(self.depth):
            each.append(self.block(self.rematerialised(Block), f"encoder.layer.{i}")(each[-1]))
        return nn.LayerNorm(self.epsilon, name="layernorm")(each[-1]), each[self.depth * 3 // 4]

    @nn.nowrap
    def block(self, kind: Any, name: str) -> Block:
        sizes = self.heads, self.mlp_ratio, self.swiglu, self.epsilon
        return kind(*sizes, self.dtype, self.activation, self.layer_scale, name=name)
