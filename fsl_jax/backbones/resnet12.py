"""The two networks that the literature calls ResNet-12."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fsl_jax.backbones.base import FourBlocks
from fsl_jax.layers import BatchNorm, Conv, drop_block, max_pool
from fsl_jax.types import Training

DROP_BLOCK_SIZE = 5
DROP_BLOCK_RAMP_STEPS = 40_000


class ResidualBlock(nn.Module):
    """Three 3 x 3 convolutions and a 1 x 1 shortcut."""

    width: int
    stride: int  # of the middle convolution
    pool: bool
    slope: float  # of the leaky ReLU
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, training: Training | None) -> Array:
        def conv_bn(x: Array, size: int, stride: int, name: str) -> Array:
            x = Conv(self.width, size, stride, self.dtype, name=f"conv{name}")(x)
            return BatchNorm(dtype=self.dtype, name=f"bn{name}")(x, training)

        y = nn.leaky_relu(conv_bn(x, 3, 1, "1"), self.slope)
        y = nn.leaky_relu(conv_bn(y, 3, self.stride, "2"), self.slope)
        y = conv_bn(y, 3, 1, "3")
        y += conv_bn(x, 1, self.stride, "_skip")
        return nn.leaky_relu(max_pool(y) if self.pool else y, self.slope)


class PooledResNet12(FourBlocks):
    """SSFormers' backbone: each block ends in a max-pool."""

    strided: ClassVar[bool] = False

    widths: tuple[int, ...] = (64, 160, 320, 640)
    pools: int = 4  # the first blocks halve the map

    @nn.nowrap
    def block(self, i: int, x: Array, training: Training | None) -> Array:
        block, name = self.rematerialised(ResidualBlock), f"block{i + 1}"
        x = block(self.widths[i], 1, i < self.pools, 0.1, self.dtype, name=name)(x, training)
        return _regularise(x, i, training)

    @property
    def least_size(self) -> int:
        return 2**self.pools


class StridedResNet12(FourBlocks):
    """CAN's backbone: a stem, then blocks with stride 2."""

    widths: tuple[int, ...] = (64, 128, 256, 512)
    pools: int = 4  # the first blocks halve the map

    @nn.nowrap
    def block(self, i: int, x: Array, training: Training | None) -> Array:
        if i == 0:
            x = Conv(self.widths[0], 3, 1, self.dtype, name="conv_stem")(x)
            x = nn.relu(BatchNorm(dtype=self.dtype, name="bn_stem")(x, training))
        block, stride = self.rematerialised(ResidualBlock), 2 if i < self.pools else 1
        x = block(self.widths[i], stride, False, 0.0, self.dtype, name=f"block{i + 1}")(x, training)
        return _regularise(x, i, training)


def _regularise(x: Array, block: int, training: Training | None) -> Array:
    """Dropout after the first two blocks; after the others DropBlock, which starts gently."""
    if training is None or not training.drop_rate:
        return x
    keys = jax.vmap(lambda key: jax.random.fold_in(key, block))(training.key)
    if block < 2:
        return drop_block(x, keys, training.drop_rate, 1)
    ramp = jnp.minimum(training.step / DROP_BLOCK_RAMP_STEPS, 1)
    return drop_block(x, keys, training.drop_rate * ramp, DROP_BLOCK_SIZE)
