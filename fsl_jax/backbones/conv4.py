"""Conv-64F (Vinyals et al., 2016), and the forms that it has in others' code."""

from typing import Any, ClassVar

import flax.linen as nn
from jax import Array

from fsl_jax import ops
from fsl_jax.backbones.base import FourBlocks
from fsl_jax.layers import BatchNorm, Conv
from fsl_jax.types import Features, Training


class ConvBlock(nn.Module):
    width: int
    pool: bool
    slope: float  # of the leaky ReLU
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, training: Training | None) -> Array:
        x = Conv(self.width, dtype=self.dtype, name="conv")(x)
        # ReLU commutes with max, and after it has a quarter of the work.
        x = BatchNorm(dtype=self.dtype, pool=self.pool, name="bn")(x, training)
        return nn.leaky_relu(x, self.slope) if self.slope else nn.relu(x)


class Conv4(FourBlocks):
    strided: ClassVar[bool] = False
    slope: ClassVar[float] = 0.0

    widths: tuple[int, ...] = (64, 64, 64, 64)
    pools: int = 4  # the first blocks halve the map

    @nn.nowrap
    def block(self, i: int, x: Array, training: Training | None) -> Any:
        block, name = self.rematerialised(ConvBlock), f"block{i + 1}"
        return block(self.widths[i], i < self.pools, self.slope, self.dtype, name=name)(x, training)

    @property
    def least_size(self) -> int:
        return 2**self.pools


class MaxConv4(Conv4):
    """FEAT's form: an image's vector is the maximum over its map."""

    @nn.nowrap
    def block(self, i: int, x: Array, training: Training | None) -> Any:
        x = super().block(i, x, training)
        return Features(x, ops.largest(ops.largest(x, 1), 1)) if i == 3 else x


class LeakyConv4(Conv4):
    """The form in SSFormers' code."""

    slope: ClassVar[float] = 0.2


class BareConv4(LeakyConv4):
    """As that, with a last block that is one unpadded convolution."""

    @nn.nowrap
    def block(self, i: int, x: Array, training: Training | None) -> Any:
        if i < 3:
            return super().block(i, x, training)
        return Conv(self.widths[i], dtype=self.dtype, name="conv4")(x)[:, 1:-1, 1:-1]

    @property
    def least_size(self) -> int:
        return 3 * 2 ** min(self.pools, 3)
