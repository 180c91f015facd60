"""A published model's tensors -> a module's variables."""

import re
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from fsl_jax.backbones import hub
from fsl_jax.errors import UserError
from fsl_jax.types import Variables

# Transformers' layers have DINOv2's names here, and ResNets' have timm's. These turn the others'.
Renaming = Sequence[tuple[str, Any]]
SIGLIP_LAYERS: Renaming = (
    (r"^encoder\.layers", "encoder.layer"),
    (r"layer_norm(\d)", r"norm\1"),
    (r"self_attn\.q_proj", "attention.attention.query"),
    (r"self_attn\.k_proj", "attention.attention.key"),
    (r"self_attn\.v_proj", "attention.attention.value"),
    (r"(self_attn|attention)\.out_proj", "attention.output.dense"),
    (r"^head\.layernorm", "head.norm2"),
    (r"^(post_layernorm|final_layer_norm)", "layernorm"),
    (r"position_embedding\.weight", "position_embeddings"),
    (r"patch_embedding\.", "patch_embeddings.projection."),
)
SIGLIP_TEXT: Renaming = ((r"^text_model\.", ""), *SIGLIP_LAYERS)
RENAMINGS: dict[str, Renaming] = {  # a model that was saved under a classifier has a prefix
    "dinov2": ((r"^dinov2(_with_registers)?\.", ""),),
    "siglip": ((r"^vision_model\.", ""), *SIGLIP_LAYERS),
    "vit": (
        (r"^vit\.", ""),
        (r"layernorm_before", "norm1"),
        (r"layernorm_after", "norm2"),
        (r"intermediate\.dense", "mlp.fc1"),
        (r"(\d)\.output\.dense", r"\1.mlp.fc2"),
    ),
    "resnet": (
        (r"^resnet\.", ""),
        (r"^embedder\.embedder", "layer.0"),
        (r"^encoder\.stages\.(\d)\.layers", lambda found: f"layer{int(found[1]) + 1}"),
        (r"layer\.(\d)\.convolution", lambda found: f"conv{int(found[1]) + 1}"),
        (r"layer\.(\d)\.normalization", lambda found: f"bn{int(found[1]) + 1}"),
        (r"shortcut\.convolution", "downsample.0"),
        (r"shortcut\.normalization", "downsample.1"),
    ),
}
LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
STACKED = "head.attention.in_proj_"  # PyTorch's own attention holds its three projections as one
OF_A_BLOCK = re.compile(r"(encoder\.layer|layer\d)\..*(weight|bias)")


def variables(source: str, module: nn.Module, like: Any, renaming: Renaming) -> Variables:
    """The variables of `module`, which takes an input `like` this one. Only those are read."""
    stored = hub.Tensors(source)
    places: dict[str, tuple[str, int | None]] = {}
    for theirs in stored:
        name = theirs
        for pattern, replacement in renaming:
            name = re.sub(pattern, replacement, name)
        places[name] = theirs, None
        for third, part in enumerate(("query", "key", "value") * name.startswith(STACKED)):
            places[name.replace(STACKED, f"head.attention.attention.{part}.")] = theirs, third

    def misfit(name: str) -> UserError:
        return UserError(f"In {source}, {hub.CONFIG} does not fit the weights, as {name} shows.")

    def convert(path: Any, wanted: Any) -> np.ndarray:
        _, *layers, leaf = (part.key for part in path)
        if (name := ".".join([*layers, LEAVES.get(leaf, leaf)])) not in places:
            raise misfit(name)
        theirs, third = places.pop(name)
        tensor = stored[theirs] if third is None else np.split(stored[theirs], 3)[third]
        if leaf == "kernel":  # [out, in, ...] -> [..., in, out]
            tensor = np.moveaxis(tensor, (1, 0), (-2, -1))
        if tensor.shape != wanted.shape:
            raise misfit(name)
        return np.ascontiguousarray(tensor, np.float32)

    shapes = jax.eval_shape(lambda x: module.init(jax.random.key(0), x), like)
    found = jax.tree.map_with_path(convert, dict(shapes))
    if left := list(filter(OF_A_BLOCK.match, places)):
        raise misfit(left[0])
    return found
