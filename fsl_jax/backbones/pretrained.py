"""Published networks: their configs -> backbones, and their tensors -> variables."""

import contextlib
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fsl_jax.backbones import BACKBONES, hub
from fsl_jax.backbones.base import LARGE_PHOTOS, Backbone
from fsl_jax.backbones.dinov2 import ACTIVATIONS, DINOv2
from fsl_jax.backbones.hub import CONFIG, DEFAULT
from fsl_jax.backbones.resnet import ResNet
from fsl_jax.errors import UserError, check_choice, some
from fsl_jax.types import Variables

SIZE = LARGE_PHOTOS.size
PREPROCESSOR = "preprocessor_config.json"
RESNETS = {  # timm's name -> the blocks of each stage, and whether they are bottlenecks
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}
DINOV2_OPTIONS = {  # transformers' name -> ours
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
    "mlp_ratio": "mlp_ratio",
    "use_swiglu_ffn": "swiglu",
    "patch_size": "patch",
    "layer_norm_eps": "epsilon",
}
DINOV2_FIXED = {"num_channels": 3, "qkv_bias": True}
TIMM_FIXED = {"global_pool": "avg", "in_chans": 3, "act_layer": "relu", "output_stride": 32}
TRAINING_ONLY = ("num_classes", "drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last")
LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


def is_source(name: str) -> bool:
    """Whether a backbone's name is meant as a hub name or a folder."""
    return name not in BACKBONES and ("/" in name or Path(name).is_dir())


def architecture(source: str) -> str:
    """Describe a published model as JSON for `build`. Runs store this, and open without the hub."""
    published = hub.description(source, CONFIG)
    name = published.get("model_type") or published.get("architecture")
    if name == "dinov2":
        return json.dumps({"name": name} | _dinov2_options(source, published))
    if name in RESNETS:
        changed = {
            k: v for k, v in (published.get("model_args") or {}).items() if k not in TRAINING_ONLY
        }
        _refuse_others(
            source, changed | {"global_pool": published.get("global_pool", "avg")}, TIMM_FIXED
        )
        pixels = published.get("pretrained_cfg", published)
        return json.dumps({"name": name} | _unusual(pixels.get("mean"), pixels.get("std")))
    raise UserError(
        f"{source} holds a model of the kind {name!r}. These can be read: DINOv2 without "
        f"registers, as {DEFAULT}, and timm's {', '.join(RESNETS)}, as timm/resnet18.a1_in1k."
    )


def _dinov2_options(source: str, published: dict[str, Any]) -> dict[str, Any]:
    _refuse_others(source, {k: published[k] for k in DINOV2_FIXED.keys() & published}, DINOV2_FIXED)
    options = {ours: published[own] for own, ours in DINOV2_OPTIONS.items() if own in published}
    options["grid"] = published.get("image_size", SIZE) // published.get("patch_size", 14)
    if (activation := published.get("hidden_act", "gelu")) != "gelu":
        check_choice(f"hidden_act in {source}:", activation, ACTIVATIONS)
        options["activation"] = activation
    pixels: dict[str, Any] = {}
    if not source.startswith("facebook/dinov2-") or Path(source).is_dir():  # those have the usual
        with contextlib.suppress(hub.Absent):
            pixels = hub.description(source, PREPROCESSOR)
    mean, std = pixels.get("image_mean"), pixels.get("image_std")
    if not pixels.get("do_normalize", True):
        mean, std = 0, 1
    factor = pixels.get("rescale_factor", 1 / 255) if pixels.get("do_rescale", True) else 1
    return options | _unusual(mean, std, white=255 * factor)


def _unusual(mean: Any, std: Any, white: float = 1) -> dict[str, list[float]]:
    """The mean and deviation for pixels from 0 to 1, where they are not ImageNet's."""
    found = {}
    for name, given in {"mean": mean, "std": std}.items():
        usual = getattr(LARGE_PHOTOS, name)
        if not np.allclose(
            values := np.broadcast_to(usual if given is None else given, 3) / white, usual
        ):
            found[name] = values.tolist()
    return found


def _refuse_others(source: str, given: dict[str, Any], fixed: dict[str, Any]) -> None:
    if others := [
        f"{k}={v!r}" for k, v in sorted(given.items()) if k not in fixed or v != fixed[k]
    ]:
        raise UserError(f"{source} was built with {some(others)}, which fsl_jax cannot follow.")


def build(architecture: str, dtype: Any = jnp.float32, remat: bool = False) -> Backbone:
    options = json.loads(architecture)
    name = options.pop("name")
    mean, std = (tuple(options.pop(key, getattr(LARGE_PHOTOS, key))) for key in ("mean", "std"))
    pixels = dataclasses.replace(LARGE_PHOTOS, mean=mean, std=std)
    if name == "dinov2":
        return DINOv2(dtype, remat, pixels, **options)
    return ResNet(dtype, remat, pixels, *RESNETS[name])


def encoder_variables(source: str, backbone: nn.Module) -> Variables:
    """The published weights, as the variables of an `Encoder` around `backbone`."""
    # A DINOv2 saved with a classifier on top has this prefix.
    tensors = {name.removeprefix("dinov2."): x for name, x in hub.tensors(source).items()}

    def misfit(name: str) -> UserError:
        return UserError(f"In {source}, {CONFIG} does not fit the weights, as {name} shows.")

    def convert(path: Any, wanted: Any) -> np.ndarray:
        _, *layers, leaf = (part.key for part in path)
        name = ".".join([*layers, LEAVES.get(leaf, leaf)])
        tensor = tensors.pop(name, None)
        if tensor is not None and leaf == "kernel":  # [out, in, ...] -> [..., in, out]
            tensor = np.moveaxis(tensor, (1, 0), (-2, -1))
        if tensor is None or tensor.shape != wanted.shape:
            raise misfit(name)
        return np.ascontiguousarray(tensor, np.float32)

    image = jax.ShapeDtypeStruct((1, SIZE, SIZE, 3), jnp.float32)
    shapes = jax.eval_shape(lambda image: backbone.init(jax.random.key(0), image), image)
    variables = jax.tree.map_with_path(convert, dict(shapes))
    if left := [
        name for name in tensors if re.match(r"(encoder\.layer|layer\d)\..*(weight|bias)", name)
    ]:
        raise misfit(left[0])
    return {collection: {"backbone": own} for collection, own in variables.items()}
