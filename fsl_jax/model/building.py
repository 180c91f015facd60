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
from fsl_jax.backbones.base import FourBlocks
from fsl_jax.config.settings import Settings
from fsl_jax.data.settings import FEATURES
from fsl_jax.errors import UserError, check_choice
from fsl_jax.heads.base import Head
from fsl_jax.heads.variables import init_variables
from fsl_jax.learners.base import Blocks, Learner, with_blocks
from fsl_jax.model.encoder import Encoder, Given
from fsl_jax.runtime import devices, precision
from fsl_jax.types import Bound, Weights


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

    @property
    def whole_encoder(self) -> Encoder:
        """The encoder with all of its backbone. A learner's stops short."""
        return self.encoder.clone(blocks=None)

    def bound_head(self, weights: Weights) -> Bound:
        return Bound(self.head, with_blocks(self.head, weights["head"], weights["encoder"]))

    def init(self, key: Array) -> Weights:
        return jax.jit(Model._init, static_argnums=0)(self, key)

    @precision.exact
    def _init(self, key: Array) -> Weights:
        keys = jax.random.split(key, 3)
        image = jnp.zeros(self.encoder.input_like(1, self.encoder.size).shape)
        tokens, encoder = self.whole_encoder.init_with_output(keys[0], image)
        own: Any = tokens if self.encoder.blocks is None else self.encoder.apply(encoder, image)
        return {
            "encoder": dict(encoder),
            "head": init_variables(self.head, keys[1], own.shape[1:]),
            "classifier": dict(self.classifier.init(keys[2], tokens)),
        }


def build(settings: Settings, training_classes: int) -> Model:
    head = heads.build(settings.head.name, **settings.head.options)
    classifier = GlobalClassifier(max(training_classes, 1), settings.classifier.cosine_scale)
    features, chosen = dataclasses.asdict(settings.features), settings.backbone
    if settings.data.name == FEATURES:
        return Model(Given(kind=features["kind"], shape=chosen.given_shape), head, classifier)
    pixels: Any = {"mean": chosen.mean, "std": chosen.std, "crop": chosen.crop}
    encoder = Encoder(_backbone(settings), frozen=chosen.frozen, parent=None, **features, **pixels)
    if isinstance(head, Learner):
        encoder = encoder.clone(blocks=head.cached_blocks, mirror=False)
        head = head.clone(blocks=_blocks_after(encoder))
    return Model(encoder, head, classifier)


def _blocks_after(encoder: Encoder) -> Blocks:
    backbone, image = encoder.backbone, encoder.input_like(1, encoder.size)
    if encoder.blocks and not isinstance(backbone, FourBlocks):
        raise UserError("This backbone cannot be divided. Set --config.head.cached_blocks=0.")
    cached = jax.eval_shape(encoder.init, jax.random.key(0), image)
    names = frozenset(name for collection in cached.values() for name in collection["backbone"])
    # In a loop, a CPU takes 30 times as long over the gradient of XLA's own convolution.
    unroll = devices.on_cpu() and getattr(backbone, "strided", True)
    return Blocks(backbone, encoder.blocks or 0, names, unroll)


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
