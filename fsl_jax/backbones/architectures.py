"""A published model's config files -> the options of its backbone."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from fsl_jax.backbones import hub
from fsl_jax.backbones.base import LARGE_PHOTOS
from fsl_jax.backbones.transformer import ACTIVATIONS
from fsl_jax.errors import UserError, check_choice, some

PREPROCESSOR = "preprocessor_config.json"
RESNETS = {  # timm's name -> the blocks of each stage, and whether they are bottlenecks
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}
TRANSFORMER_OPTIONS = {  # transformers' name -> ours
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
    "mlp_ratio": "mlp_ratio",
    "use_swiglu_ffn": "swiglu",
    "patch_size": "patch",
    "layer_norm_eps": "epsilon",
    "num_register_tokens": "registers",
}
# What transformers takes where a config is silent.
BASE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
VIT = BASE | {"patch_size": 16, "layer_norm_eps": 1e-12}
SIGLIP_TEXT = BASE | {"hidden_act": "gelu_pytorch_tanh"}
SIGLIP = SIGLIP_TEXT | {"patch_size": 16}
TRANSFORMER_FIXED = {"num_channels": 3, "qkv_bias": True, "vision_use_head": True}
RESNET_FIXED = {
    "num_channels": 3,
    "hidden_act": "relu",
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}
TIMM_FIXED = {"global_pool": "avg", "in_chans": 3, "act_layer": "relu", "output_stride": 32}
TRAINING_ONLY = ("num_classes", "drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last")

Options = dict[str, Any]


def describe(source: str) -> Options:
    published = hub.description(source, hub.CONFIG)
    name = published.get("model_type") or published.get("architecture")
    if name in RESNETS:
        return {"name": name} | _timm_options(source, published)
    if name in ("dinov2", "dinov2_with_registers"):
        name, options = "dinov2", _image_options(source, published)
    elif name == "vit":
        options = _image_options(source, VIT | published)
    elif name in ("siglip", "siglip_vision_model"):
        options = _image_options(source, SIGLIP | published.get("vision_config", published))
        name, options["has_text"] = "siglip", name == "siglip"
    elif name == "resnet":
        options = _resnet_options(source, published)
    else:
        raise UserError(
            f"{source} holds a model of the kind {name!r}. These can be read: transformers' "
            f"DINOv2, SigLIP, ViT and ResNet, as {hub.DEFAULT}, and timm's {', '.join(RESNETS)}, "
            "as timm/resnet18.a1_in1k."
        )
    return {"name": name} | options | _pixels(source, centred=name in ("vit", "siglip"))


def text_options(source: str) -> Options:
    published = SIGLIP_TEXT | hub.description(source, hub.CONFIG).get("text_config", {})
    return _transformer_options(source, published) | {
        "length": published.get("max_position_embeddings", 64),
        "projection": published.get("projection_size") or published["hidden_size"],
    }


def _transformer_options(source: str, published: Options) -> Options:
    _refuse_others(source, published, TRANSFORMER_FIXED)
    options = {
        ours: published[own] for own, ours in TRANSFORMER_OPTIONS.items() if own in published
    }
    if "intermediate_size" in published and "mlp_ratio" not in published:
        options["mlp_ratio"] = published["intermediate_size"] / published["hidden_size"]
    if (activation := published.get("hidden_act", "gelu")) != "gelu":
        check_choice(f"hidden_act in {source}:", activation, ACTIVATIONS)
        options["activation"] = activation
    return options


def _image_options(source: str, published: Options) -> Options:
    size = published.get("image_size", LARGE_PHOTOS.size)
    options = _transformer_options(source, published)
    options["grid"] = size // published.get("patch_size", 14)
    # DINOv2 names the size of its last few steps of training, and is used at the usual one.
    return options | ({} if "dinov2" in published.get("model_type", "") else {"size": size})


def _resnet_options(source: str, published: Options) -> Options:
    bottleneck = published.get("layer_type", "bottleneck") == "bottleneck"
    sizes = published.get("hidden_sizes", [256, 512, 1024, 2048])
    widths = [size // 4 if bottleneck else size for size in sizes]
    _refuse_others(
        source,
        published | {"stages": len(widths)},
        RESNET_FIXED | {"embedding_size": widths[0], "stages": 4},
    )
    depths = published.get("depths", [3, 4, 6, 3])
    return {"depths": depths, "bottleneck": bottleneck, "widths": widths}


def _timm_options(source: str, published: Options) -> Options:
    changed = {
        k: v for k, v in (published.get("model_args") or {}).items() if k not in TRAINING_ONLY
    }
    given = changed | {"global_pool": published.get("global_pool", "avg")}
    _refuse_others(source, given, dict.fromkeys(changed, ...) | TIMM_FIXED)
    pixels = published.get("pretrained_cfg", published)
    return _unusual(pixels.get("mean"), pixels.get("std"))


def _pixels(source: str, centred: bool) -> Options:
    """`centred` kinds take pixels from -1 to 1, unless their files say otherwise."""
    pixels: Options = {"image_mean": 0.5, "image_std": 0.5} if centred else {}
    if not source.startswith("facebook/dinov2-") or Path(source).is_dir():  # those have the usual
        with contextlib.suppress(hub.Absent):
            pixels |= hub.description(source, PREPROCESSOR)
    mean, std = pixels.get("image_mean"), pixels.get("image_std")
    if not pixels.get("do_normalize", True):
        mean, std = 0, 1
    factor = pixels.get("rescale_factor", 1 / 255) if pixels.get("do_rescale", True) else 1
    return _unusual(mean, std, white=255 * factor)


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


def _refuse_others(source: str, given: Options, fixed: Options) -> None:
    if others := [f"{k}={v!r}" for k, v in sorted(given.items()) if v != fixed.get(k, v)]:
        raise UserError(f"{source} was built with {some(others)}, which fsl_jax cannot follow.")
