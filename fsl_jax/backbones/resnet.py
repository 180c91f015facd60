"""The ImageNet ResNets (He et al., 2016). Layers are named as in timm's published files."""

from typing import Any, ClassVar

import flax.linen as nn
from jax import Array

from fsl_jax.backbones.base import Backbone, average_pooled
from fsl_jax.convolution import conv
from fsl_jax.layers import BatchNorm
from fsl_jax.types import Features, Training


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
            y = conv(*layer, self.dtype, f"conv{i}")(nn.relu(y) if i > 1 else y)
            y = BatchNorm(name=f"bn{i}")(y, training)
        if self.stride > 1 or x.shape != y.shape:
            x = conv(y.shape[-1], 1, self.stride, self.dtype, "downsample.0")(x)
            x = BatchNorm(name="downsample.1")(x, training)
        return nn.relu(x + y)


class ResNet(Backbone):
    published: ClassVar[bool] = True

    depths: tuple[int, ...] = (2, 2, 2, 2)
    bottleneck: bool = False

    @nn.compact
    def __call__(self, images: Array, training: Training | None = None) -> Features:
        x = BatchNorm(name="bn1")(conv(64, 7, 2, self.dtype, "conv1")(images), training)
        x = nn.relu(nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1))))
        for stage, depth in enumerate(self.depths):
            for i in range(depth):
                options = (64 * 2**stage, 2 if stage and not i else 1, self.bottleneck, self.dtype)
                x = self.rematerialised(Block)(*options, name=f"layer{stage + 1}.{i}")(x, training)
        return average_pooled(x)
