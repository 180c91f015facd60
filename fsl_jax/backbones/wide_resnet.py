"""WRN-28-10: the Wide Residual Network (Zagoruyko and Komodakis, 2016)."""

from typing import Any

import flax.linen as nn
import jax
from jax import Array

from fsl_jax.backbones.base import FourBlocks
from fsl_jax.layers import BatchNorm, Conv, drop_block
from fsl_jax.types import Training

BLOCKS_PER_GROUP = 4  # the depth is 6 x 4 + 4


class WideBlock(nn.Module):
    """BatchNorm and ReLU come before each of its two convolutions."""

    width: int
    stride: int
    number: int  # in the network, which sets its dropout apart from the other blocks'
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, training: Training | None) -> Array:
        active = nn.relu(BatchNorm(dtype=self.dtype, name="bn1")(x, training))
        y = Conv(self.width, 3, self.stride, self.dtype, name="conv1")(active)
        y = nn.relu(BatchNorm(dtype=self.dtype, name="bn2")(y, training))
        if training is not None and training.drop_rate:
            keys = jax.vmap(lambda key: jax.random.fold_in(key, self.number))(training.key)
            y = drop_block(y, keys, training.drop_rate, 1)
        y = Conv(self.width, 3, 1, self.dtype, name="conv2")(y)
        if self.stride > 1 or x.shape != y.shape:
            x = Conv(self.width, 1, self.stride, self.dtype, name="conv_skip")(active)
        return (x + y).astype(self.dtype)


class WideResNet(FourBlocks):
    widths: tuple[int, ...] = (16, 160, 320, 640)  # the stem's, and the three groups'
    pools: int = 2  # so many of the groups after the first halve the map

    @nn.nowrap
    def block(self, i: int, x: Array, training: Training | None) -> Array:
        if i == 0:
            return Conv(self.widths[0], dtype=self.dtype, name="conv_stem")(x)
        for j in range(BLOCKS_PER_GROUP):
            stride = 2 if j == 0 and 1 < i <= self.pools + 1 else 1
            number, block = (i - 1) * BLOCKS_PER_GROUP + j + 1, self.rematerialised(WideBlock)
            x = block(self.widths[i], stride, number, self.dtype, name=f"block{number}")(
                x, training
            )
        return nn.relu(BatchNorm(name="bn")(x, training)) if i == 3 else x
