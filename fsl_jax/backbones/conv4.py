"""Conv-64F (Vinyals et al., 2016)."""

from typing import Any

import flax.linen as nn
from jax import Array

from fsl_jax.backbones.base import Backbone
from fsl_jax.layers import BatchNorm, Conv
from fsl_jax.types import Training


class ConvBlock(nn.Module):
    width: int
    pool: bool
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, training: Training | None) -> Array:
        x = Conv(self.width, dtype=self.dtype, name="conv")(x)
        # ReLU commutes with max, and after it has a quarter of the work.
        return nn.relu(BatchNorm(dtype=self.dtype, pool=self.pool, name="bn")(x, training))


class Conv4(Backbone):
    widths: tuple[int, ...] = (64, 64, 64, 64)
    pools: int = 4  # the first blocks halve the map

    @nn.compact
    def __call__(self, images: Array, training: Training | None = None) -> Array:
        x = images
        for i, width in enumerate(self.widths):
            block = self.rematerialised(ConvBlock)
            x = block(width, i < self.pools, self.dtype, name=f"block{i + 1}")(x, training)
        return x

    @property
    def least_size(self) -> int:
        return 2**self.pools
