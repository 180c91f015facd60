"""Backbones: images -> feature maps. `base.py` has the contract."""

import inspect

import flax.linen as nn

from fsl_jax import options
from fsl_jax.backbones.base import Backbone, Preprocessing, preprocessing_of
from fsl_jax.backbones.conv4 import BareConv4, Conv4, LeakyConv4, MaxConv4
from fsl_jax.backbones.resnet import ResNet18
from fsl_jax.backbones.resnet10 import ResNet10
from fsl_jax.backbones.resnet12 import PooledResNet12, StridedResNet12
from fsl_jax.backbones.wide_resnet import WideResNet
from fsl_jax.errors import UserError

BACKBONES: dict[str, type[Backbone]] = {  # those that train from scratch
    "conv4": Conv4,
    "conv4_bare": BareConv4,
    "conv4_leaky": LeakyConv4,
    "conv4_max": MaxConv4,
    "resnet10": ResNet10,
    "resnet12": PooledResNet12,
    "resnet12_strided": StridedResNet12,
    "resnet18": ResNet18,
    "wrn28_10": WideResNet,
}

__all__ = ["BACKBONES", "Backbone", "Preprocessing", "find_own", "preprocessing_of"]


def find_own(name: str) -> type[nn.Module] | None:
    """The user's module, if the name is written `module:Class`."""
    if not options.names_an_import(name):
        return None
    module = options.imported(name, nn.Module)
    try:
        inspect.signature(module.__call__).bind("self", "images", "training")
    except TypeError:
        raise UserError(f"{name} needs a method __call__(self, images, training=None).") from None
    return module
