"""Published weights, from the Hugging Face hub or from a folder with the same two files."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from fsl_jax.backbones import BACKBONES
from fsl_jax.backbones.base import LARGE_PHOTOS, Backbone
from fsl_jax.backbones.dinov2 import DINOv2
from fsl_jax.backbones.resnet import ResNet
from fsl_jax.errors import UserError
from fsl_jax.types import Variables

DEFAULT = "facebook/dinov2-small"
SIZE = LARGE_PHOTOS.size
CONFIG, WEIGHTS = "config.json", "model.safetensors"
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
LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


def is_source(name: str) -> bool:
    """Whether a backbone's name is meant as a hub name or a folder."""
    return name not in BACKBONES and ("/" in name or Path(name).is_dir())


def architecture(source: str) -> str:
    """Describe a published model as JSON for `build`. Runs store this, and open without the hub."""
    path = locate(source, CONFIG)
    try:
        published = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a model's description: {error}.") from error
    name = published.get("model_type") or published.get("architecture")
    if name == "dinov2":
        options = {ours: published[own] for own, ours in DINOV2_OPTIONS.items() if own in published}
        options["grid"] = published.get("image_size", SIZE) // published.get("patch_size", 14)
        return json.dumps({"name": name} | options)
    if name in RESNETS:
        pixels = published.get("pretrained_cfg", {})
        usual = {"mean": LARGE_PHOTOS.mean, "std": LARGE_PHOTOS.std}
        own = {k: pixels[k] for k in usual if not np.allclose(pixels.get(k, usual[k]), usual[k])}
        return json.dumps({"name": name} | own)
    raise UserError(
        f"{source} holds a model of the kind {name!r}. These can be read: DINOv2 without "
        f"registers, as {DEFAULT}, and timm's {', '.join(RESNETS)}, as timm/resnet18.a1_in1k."
    )


def build(architecture: str, dtype: Any = jnp.float32, remat: bool = False) -> Backbone:
    options = json.loads(architecture)
    name = options.pop("name")
    if name == "dinov2":
        return DINOv2(dtype, remat, **options)
    mean, std = (tuple(options.get(key, getattr(LARGE_PHOTOS, key))) for key in ("mean", "std"))
    pixels = dataclasses.replace(LARGE_PHOTOS, mean=mean, std=std)
    return ResNet(dtype, remat, pixels, *RESNETS[name])


def encoder_variables(source: str, backbone: nn.Module) -> Variables:
    """The published weights, as the variables of an `Encoder` around `backbone`."""
    file = locate(source, WEIGHTS)
    try:
        tensors = safetensors.numpy.load_file(file)
    except safetensors.SafetensorError as error:
        raise UserError(f"{file} is damaged ({error}). Download it again.") from error
    # A DINOv2 saved with a classifier on top has this prefix.
    tensors = {name.removeprefix("dinov2."): tensor for name, tensor in tensors.items()}

    def convert(path: Any, wanted: Any) -> np.ndarray:
        _, *layers, leaf = (part.key for part in path)
        name = ".".join([*layers, LEAVES.get(leaf, leaf)])
        tensor = tensors.pop(name, None)
        if tensor is not None and leaf == "kernel":  # [out, in, ...] -> [..., in, out]
            tensor = np.moveaxis(tensor, (1, 0), (-2, -1))
        if tensor is None or tensor.shape != wanted.shape:
            raise UserError(f"{file} does not fit the {CONFIG} beside it, as {name} shows.")
        return np.ascontiguousarray(tensor, np.float32)

    image = jax.ShapeDtypeStruct((1, SIZE, SIZE, 3), jnp.float32)
    shapes = jax.eval_shape(lambda image: backbone.init(jax.random.key(0), image), image)
    variables = jax.tree.map_with_path(convert, dict(shapes))
    return {collection: {"backbone": own} for collection, own in variables.items()}


def locate(source: str, name: str) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir():
        if not (folder / name).is_file():
            raise UserError(
                f"{folder.resolve()} has no {name}. A model's folder holds {CONFIG} and {WEIGHTS}."
            )
        return folder / name
    # What is plainly a mistyped path is not sent to the hub.
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII):
        raise UserError(
            f"There is no folder {folder.resolve()}, and {source} is not a hub name like {DEFAULT}."
        )
    import huggingface_hub  # slow to import, and a saved model does not need it

    if isinstance(cached := huggingface_hub.try_to_load_from_cache(source, name), str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(source, name))
    except Exception as error:  # the types vary with the hub client's version and HTTP library
        raise UserError(
            f"There is no folder {source}, and the hub did not give its {name} "
            f"({type(error).__name__}). Check the name. Without a network, copy {CONFIG} and "
            f"{WEIGHTS} from https://huggingface.co/{source}/tree/main into a folder, and give "
            "that folder in place of the name."
        ) from error
