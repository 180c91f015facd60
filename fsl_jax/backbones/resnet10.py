"""A residual network at a quarter of ResNet-12's arithmetic, for the `strong` recipe.

It pools early, where the maps are large and the channels few, and widens only at the very end. As
in airbench (Jordan, 2024), its kernels start as the identity, which speeds up a short training.
"""

from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fsl_jax.backbones.base import FourBlocks
from fsl_jax.layers import BatchNorm, Conv, max_pool
from fsl_jax.types import Training

RANDOM = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def identity_first(key: Array, shape: tuple[int, ...]) -> Array:
    """A 3 x 3 kernel whose first channels copy its input. The others are random."""
    copied = min(shape[2:])
    kernel = RANDOM(key, shape).at[..., :copied].set(0)
    return kernel.at[1, 1, :, :copied].set(jnp.eye(shape[2], copied))


class Layer(nn.Module):
    """A 3 x 3 convolution and BatchNorm."""

    width: int
    dtype: Any
    pool: bool = False
    kernel_init: Any = identity_first

    @nn.compact
    def __call__(self, x: Array, training: Training | None) -> Array:
        x = Conv(self.width, 3, 1, self.dtype, self.kernel_init, name="conv")(x)
        return BatchNorm(dtype=self.dtype, pool=self.pool, name="bn")(x, training)


class Block(nn.Module):
    """A layer that widens, then two with a shortcut around them."""

    width: int
    pool: bool
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, training: Training | None) -> Array:
        first, second, third = (Layer(self.width, self.dtype, name=f"layer{i}") for i in (1, 2, 3))
        x = nn.gelu(first(x, training))
        x += third(nn.gelu(second(x, training)), training)
        return nn.gelu(max_pool(x) if self.pool else x)


class ResNet10(FourBlocks):
    strided: ClassVar[bool] = False

    widths: tuple[int, ...] = (64, 160, 384, 1024)  # of the stem, of two blocks, and of the map
    pools: int = 3  # the stem halves the map twice, and each block once

    @nn.nowrap
    def block(self, i: int, x: Array, training: Training | None) -> Array:
        width = self.widths[i]
        if i == 0:
            first = Layer(max(width // 2, 1), self.dtype, self.pools > 0, RANDOM, name="stem1")
            x = nn.gelu(
                Layer(width, self.dtype, name="stem2")(nn.gelu(first(x, training)), training)
            )
            return nn.gelu(Layer(width, self.dtype, self.pools > 1, name="stem3")(x, training))
        if i < 3:
            block = self.rematerialised(Block)
            return block(width, self.pools > i + 1, self.dtype, name=f"block{i}")(x, training)
        x = Conv(width, 1, dtype=self.dtype, name="conv")(x)
        return nn.relu(BatchNorm(dtype=self.dtype, name="bn")(x, training))

    @property
    def least_size(self) -> int:
        return 2**self.pools
