"""The ResNets (He et al., 2016). Layers are named as in timm's published files."""

from typing import Any

import flax.linen as nn
from jax import Array

from fsl_jax.backbones.base import LARGE_PHOTOS, FourBlocks, Preprocessing
from fsl_jax.layers import BatchNorm, Conv
from fsl_jax.types import Training


class Block(nn.Module):
    width: int
    stride: int
    bottleneck: bool
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, training: Training | None) -> Array:
        layers = [(self.width, 3, self.stride), (self.width, 3, 1)]  # width, size and stride
        if self.bottleneck:
            layers = [(self.width, 1, 1), layers[0], (4 * self.width, 1, 1)]
        y = x
        for i, layer in enumerate(layers, 1):
            y = Conv(*layer, self.dtype, name=f"conv{i}")(nn.relu(y) if i > 1 else y)
            y = BatchNorm(dtype=self.dtype, name=f"bn{i}")(y, training)
        if self.stride > 1 or x.shape != y.shape:
            x = Conv(y.shape[-1], 1, self.stride, self.dtype, name="downsample.0")(x)
            x = BatchNorm(dtype=self.dtype, name="downsample.1")(x, training)
        return nn.relu(x + y)


class ResNet(FourBlocks):
    """The form for large photos, whose stem quarters the side. Published weights have this one."""

    preprocessing: Preprocessing = LARGE_PHOTOS
    depths: tuple[int, ...] = (2, 2, 2, 2)
    bottleneck: bool = False
    widths: tuple[int, ...] = (64, 128, 256, 512)

    @property
    def width(self) -> int:
        return self.widths[-1] * (4 if self.bottleneck else 1)

    pools: int = 3  # so many of the stages after the first halve the map

    @nn.nowrap
    def block(self, i: int, x: Array, training: Training | None) -> Array:
        x = self.stem(x, training) if i == 0 else x
        for j in range(self.depths[i]):
            stride = 2 if j == 0 and 0 < i <= self.pools else 1
            block, name = self.rematerialised(Block), f"layer{i + 1}.{j}"
            x = block(self.widths[i], stride, self.bottleneck, self.dtype, name=name)(x, training)
        return x

    def stem(self, images: Array, training: Training | None) -> Array:
        x = Conv(self.widths[0], 7, 2, self.dtype, name="conv1")(images)
        x = BatchNorm(dtype=self.dtype, name="bn1")(x, training)
        return nn.relu(nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1))))


class ResNet18(ResNet):
    """The form for small images, with one 3 x 3 convolution as its stem."""

    preprocessing: Preprocessing = Preprocessing()

    def stem(self, images: Array, training: Training | None) -> Array:
        x = Conv(self.widths[0], 3, 1, self.dtype, name="conv1")(images)
        return nn.relu(BatchNorm(dtype=self.dtype, name="bn1")(x, training))
