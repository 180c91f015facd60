"""Settings -> encoder, head and global classifier."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fsl_jax import backbones, heads, ops
from fsl_jax.backbones import BACKBONES, pretrained
from fsl_jax.config.settings import Settings
from fsl_jax.errors import UserError, check_choice
from fsl_jax.heads.base import Head
from fsl_jax.heads.variables import init_variables
from fsl_jax.model.encoder import Encoder
from fsl_jax.runtime import precision
from fsl_jax.types import Weights


class GlobalClassifier(nn.Module):
    """Tokens [..., C] -> logits over all the training classes."""

    classes: int
    cosine_scale: float = 0.0  # 0 is a linear layer

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        shape = (tokens.shape[-1], self.classes)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        if self.cosine_scale:
            return self.cosine_scale * ops.normalize(tokens) @ ops.normalize(kernel.T).T
        return tokens @ kernel + self.param("bias", nn.initializers.zeros, (self.classes,))


@dataclasses.dataclass(frozen=True)
class Model:
    """The three modules. Their variables are kept apart, in `Weights` under the same names."""

    encoder: Encoder
    head: Head
    classifier: GlobalClassifier

    def init(self, key: Array) -> Weights:
        return jax.jit(Model._init, static_argnums=0)(self, key)

    @precision.exact
    def _init(self, key: Array) -> Weights:
        keys = jax.random.split(key, 3)
        image = jnp.zeros((1, self.encoder.size, self.encoder.size, 3))
        tokens, encoder = self.encoder.init_with_output(keys[0], image)
        return {
            "encoder": dict(encoder),
            "head": init_variables(self.head, keys[1], tokens.shape[1:]),
            "classifier": dict(self.classifier.init(keys[2], tokens)),
        }


def build(settings: Settings, training_classes: int) -> Model:
    features = dataclasses.asdict(settings.features)
    return Model(
        Encoder(_backbone(settings), frozen=settings.backbone.frozen, parent=None, **features),
        heads.build(settings.head.name, **settings.head.options),
        GlobalClassifier(training_classes, settings.classifier.cosine_scale),
    )


def shapes(tree: Any) -> Any:
    return jax.tree.map(np.shape, tree)


def published_architecture(name: str) -> str:
    """The architecture behind a hub name or a folder. Empty for any other backbone."""
    return pretrained.architecture(name) if pretrained.is_source(name) else ""


def _backbone(settings: Settings) -> nn.Module:
    chosen, dtype = settings.backbone, precision.compute_dtype(settings.precision)
    backbone: nn.Module
    which = chosen.name
    if module := backbones.find_own(chosen.name):
        takes_dtype = "dtype" in {field.name for field in dataclasses.fields(module)}
        backbone = module(**{**chosen.own, **({"dtype": dtype} if takes_dtype else {})})
    elif architecture := chosen.architecture or published_architecture(chosen.name):
        backbone = pretrained.build(architecture, dtype, chosen.remat)
    else:
        check_choice("backbone.name", chosen.name, [*BACKBONES, pretrained.DEFAULT, "module:Class"])
        if len(chosen.widths) not in (0, 4):
            raise UserError(f"backbone.widths needs one for each of 4 blocks: {chosen.widths}.")
        sizes = {"pools": chosen.pools} | ({"widths": chosen.widths} if chosen.widths else {})
        backbone = BACKBONES[chosen.name](dtype, chosen.remat, **sizes)  # type: ignore[arg-type]
        which += f" with {chosen.pools} pools"
    if settings.features.size < (least := getattr(backbone, "least_size", 1)):
        raise UserError(
            f"{which} needs features.size of at least {least}, not {settings.features.size}."
        )
    return backbone
