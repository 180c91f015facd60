"""Backbones: images -> feature maps."""

from fsl_jax.backbones.base import Backbone
from fsl_jax.backbones.conv4 import Conv4
from fsl_jax.backbones.resnet12 import PooledResNet12, StridedResNet12

BACKBONES: dict[str, type[Conv4 | PooledResNet12 | StridedResNet12]] = {
    "conv4": Conv4,
    "resnet12": PooledResNet12,
    "resnet12_strided": StridedResNet12,
}

__all__ = ["BACKBONES", "Backbone"]
