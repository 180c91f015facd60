"""Made-up photos, and tiny published models in the layouts of transformers and timm."""

import json

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from fsl_jax.backbones import hub
from fsl_jax.classifier.embedding import Embedder
from fsl_jax.errors import UserError

SIGLIP = "google/siglip2-base-patch16-224"
OTHERS = (SIGLIP, "google/vit-base-patch16-224", "facebook/dinov2-with-registers-small")
SENTENCES = ["This is a photo of a Zebra.", "crème brûlée"]
SMALL = {"features.size": 28}
TINY_DINOV2 = {
    "model_type": "dinov2",
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "mlp_ratio": 2,
    "patch_size": 7,
    "image_size": 21,
}


def write_dinov2(folder):
    """Random weights under the names that transformers gives them."""
    layers = {
        "embeddings.patch_embeddings.projection": (32, 3, 7, 7),
        "layernorm": (32,),
        "encoder.layer.0.norm1": (32,),
        "encoder.layer.0.norm2": (32,),
        "encoder.layer.0.attention.attention.query": (32, 32),
        "encoder.layer.0.attention.attention.key": (32, 32),
        "encoder.layer.0.attention.attention.value": (32, 32),
        "encoder.layer.0.attention.output.dense": (32, 32),
        "encoder.layer.0.mlp.fc1": (64, 32),
        "encoder.layer.0.mlp.fc2": (32, 64),
    }
    shapes = {
        "embeddings.cls_token": (1, 1, 32),
        "embeddings.mask_token": (1, 32),
        "embeddings.position_embeddings": (1, 10, 32),
        "encoder.layer.0.layer_scale1.lambda1": (32,),
        "encoder.layer.0.layer_scale2.lambda1": (32,),
    }
    return _write_model(folder, TINY_DINOV2, shapes, layers)


def _write_model(folder, config, shapes, layers):
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.RandomState(0)  # its stream never changes
    tensors = {
        name: np.float32(rng.normal(len(shape) == 1 and "bias" not in name, 0.2, shape))
        for name, shape in shapes.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def write_siglip(folder):
    """Random weights of both towers, and a tokenizer that knows a few words."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["intermediate_size"] = 32
    words = ["<pad>", "<unk>", "cat", "dog", "owl", "emu"]
    config = {
        "model_type": "siglip",
        "vision_config": sizes | {"patch_size": 7, "image_size": 28},
        "text_config": sizes | {"max_position_embeddings": 8, "vocab_size": len(words)},
    }
    mlp = {"mlp.fc1": (32, 16), "mlp.fc2": (16, 32)}
    block = mlp | {f"self_attn.{name}_proj": (16, 16) for name in ("q", "k", "v", "out")}
    block |= {"layer_norm1": (16,), "layer_norm2": (16,)}
    head = mlp | {"attention.out_proj": (16, 16), "layernorm": (16,)}
    layers = {
        **{
            f"{t}_model.encoder.layers.0.{k}": v
            for t in ("vision", "text")
            for k, v in block.items()
        },
        **{f"vision_model.head.{name}": shape for name, shape in head.items()},
        "vision_model.embeddings.patch_embedding": (16, 3, 7, 7),
        "vision_model.post_layernorm": (16,),
        "text_model.final_layer_norm": (16,),
        "text_model.head": (16, 16),
    }
    shapes = {
        "vision_model.embeddings.position_embedding.weight": (16, 16),
        "vision_model.head.probe": (1, 1, 16),
        "vision_model.head.attention.in_proj_weight": (48, 16),
        "vision_model.head.attention.in_proj_bias": (48,),
        "text_model.embeddings.position_embedding.weight": (8, 16),
        "text_model.embeddings.token_embedding.weight": (len(words), 16),
        "logit_scale": (1,),
        "logit_bias": (1,),
    }
    _write_model(folder, config, shapes, layers)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"pad_token": "<pad>"}')
    return folder


def need_hub(name):
    try:
        for file in (hub.CONFIG, hub.WEIGHTS):
            hub.locate(name, file)
    except UserError:
        pytest.skip(f"the hub did not give {name}")


def photo(kind, variant, noise=20):
    """Class `kind` is a tiled pattern of its own, and each variant adds other noise."""
    pattern = np.tile(np.random.RandomState(kind).uniform(0, 255, (7, 7, 3)), (4, 4, 1))
    grain = np.tile(np.random.RandomState([kind, variant]).normal(0, noise, (7, 7, 3)), (4, 4, 1))
    return np.uint8((pattern + grain).clip(0, 255))


def photos(counts, first=0, noise=20):
    """Images and their labels, with `counts[n]` of class n."""
    pairs = [(kind, first + i) for kind, count in enumerate(counts) for i in range(count)]
    return [photo(*pair, noise) for pair in pairs], np.array([kind for kind, _ in pairs])


def write_classes(folder, names, count, first=0, noise=20):
    for kind, name in enumerate(names):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for variant in range(first, first + count):
            Image.fromarray(photo(kind, variant, noise)).save(folder / name / f"{variant}.png")
    return folder


def watching(monkeypatch):
    """A list that gets the bytes of each picture that goes through a classifier's network."""
    seen, pixels = [], Embedder.pixels
    monkeypatch.setattr(Embedder, "pixels", lambda *a: seen.append(a[1].tobytes()) or pixels(*a))
    return seen


def probe(size):
    """A normalised input [1, size, size, 3] with both edges and grain."""
    image = Image.fromarray(photo(0, 0)).resize((size, size), Image.Resampling.NEAREST)
    grain = np.random.RandomState(0).normal(0, 0.1, (1, size, size, 3))
    return np.float32(np.asarray(image) / 64 - 2 + grain)
