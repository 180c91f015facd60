"""Published networks, alone or joined by a `+`: their names -> backbones and variables."""

import collections
import dataclasses
import json
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from fsl_jax.backbones import BACKBONES, architectures, tensors
from fsl_jax.backbones.architectures import RESNETS, Options
from fsl_jax.backbones.base import LARGE_PHOTOS, Backbone
from fsl_jax.backbones.hub import DEFAULT
from fsl_jax.backbones.joined import Joined
from fsl_jax.backbones.resnet import ResNet
from fsl_jax.backbones.vit import DINOv2, SigLIP, ViT
from fsl_jax.types import Variables

SIZE = LARGE_PHOTOS.size
PAIR = f"google/siglip2-base-patch16-224+{DEFAULT}"
KINDS: dict[str, Any] = {"dinov2": DINOv2, "vit": ViT, "siglip": SigLIP, "resnet": ResNet}


def is_source(name: str) -> bool:
    """Whether a backbone's name is meant as a hub name or a folder, or several."""
    return name not in BACKBONES and ("/" in name or Path(sources(name)[0]).is_dir())


def sources(name: str) -> list[str]:
    """No hub name has a `+`. A folder's may."""
    return [name] if Path(name).expanduser().is_dir() else name.split("+")


def architecture(name: str) -> str:
    """Describe a published model as JSON for `build`. Runs store this, and open without the hub."""
    parts = [architectures.describe(source) for source in sources(name)]
    return json.dumps({"name": "joined", "parts": parts} if parts[1:] else parts[0])


def parts_of(architecture: str) -> list[Options]:
    options = json.loads(architecture)
    return options.get("parts", [options])


def build(architecture: str, dtype: Any = jnp.float32, remat: bool = False) -> Backbone:
    first, *others = (_build(options, dtype, remat) for options in parts_of(architecture))
    if not others:
        return first
    plain = dataclasses.replace(first.preprocessing, mean=(0, 0, 0), std=(1, 1, 1))
    return Joined(dtype, remat, plain, (first, *others))


def _build(given: Options, dtype: Any, remat: bool) -> Backbone:
    options: Options = {k: tuple(v) if isinstance(v, list) else v for k, v in given.items()}
    name, _ = options.pop("name"), options.pop("has_text", None)
    pixels = {key: options.pop(key) for key in options.keys() & {"mean", "std", "size"}}
    common = dtype, remat, dataclasses.replace(LARGE_PHOTOS, **pixels)
    return ResNet(*common, *RESNETS[name]) if name in RESNETS else KINDS[name](*common, **options)


def encoder_variables(name: str, backbone: nn.Module) -> Variables:
    """The published weights, as the variables of an `Encoder` around `backbone`."""
    if not isinstance(backbone, Joined):
        return {kind: {"backbone": own} for kind, own in _variables(name, backbone).items()}
    found: dict[str, Any] = collections.defaultdict(lambda: {"backbone": {}})
    for i, (source, part) in enumerate(zip(sources(name), backbone.parts, strict=True)):
        for kind, own in _variables(source, part).items():
            found[kind]["backbone"][f"parts_{i}"] = own
    return dict(found)


def _variables(source: str, backbone: nn.Module) -> Variables:
    kind = next(name for name, module in KINDS.items() if type(backbone) is module)
    image = jax.ShapeDtypeStruct((1, SIZE, SIZE, 3), jnp.float32)
    return tensors.variables(source, backbone, image, tensors.RENAMINGS[kind])
