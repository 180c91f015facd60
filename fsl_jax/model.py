"""Config -> encoder, head and global classifier. Refuses combinations that cannot work."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from fsl_jax import heads, ops, runtime
from fsl_jax.backbones import BACKBONES, Backbone, pretrained
from fsl_jax.errors import UserError, check_choice
from fsl_jax.features import Encoder
from fsl_jax.heads import Head
from fsl_jax.types import Scores, Support, Variables, Weights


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


ROTATION_CLASSIFIER = GlobalClassifier(4)


@dataclasses.dataclass(frozen=True)
class Model:
    encoder: Encoder
    head: Head
    classifier: GlobalClassifier

    def init(self, key: Array) -> Weights:
        return jax.jit(Model._init, static_argnums=0)(self, key)

    def _init(self, key: Array) -> Weights:
        keys = jax.random.split(key, 4)
        image = jnp.zeros((1, self.encoder.size, self.encoder.size, 3))
        tokens, encoder = self.encoder.init_with_output(keys[0], image)
        return {
            "encoder": dict(encoder),
            "head": init_head(self.head, keys[1], tokens.shape[1:]),
            "classifier": dict(self.classifier.init(keys[2], tokens)),
            "rotation": dict(ROTATION_CLASSIFIER.init(keys[3], tokens)),
        }


def init_head(head: Head, key: Array, token_shape: tuple[int, ...]) -> Variables:
    """A head's variables for tokens [P, C]. They do not depend on the ways or shots."""

    def episode(head: Head) -> Scores:
        support = Support.full(jnp.zeros((2, 1, *token_shape)))
        return head(*head.prepare_episode(support, jnp.zeros((2, *token_shape))))

    return dict(head.init(key, method=episode))


def build(config: ConfigDict, training_classes: int) -> Model:
    head = heads.build(**config.head.to_dict())
    _check_head(config, head)
    encoder = Encoder(
        _backbone(config), frozen=config.backbone.frozen, parent=None, **config.features.to_dict()
    )
    return Model(encoder, head, GlobalClassifier(training_classes, config.classifier.cosine_scale))


def suit_head(config: ConfigDict, head: type[Head]) -> None:
    """Drop what the run chose for its own head and another cannot use. Overrides come after."""
    if config.features.kind not in head.feature_kinds:
        config.features.kind = head.feature_kinds[0]
    if head.transductive:
        config.eval.self_training = False
    if head.recruit is Head.recruit:
        for section in (config.train, config.eval):
            section.update(unlabeled=0, distractors=0)


def shapes(tree: Any) -> Any:
    return jax.tree.map(np.shape, tree)


def published_architecture(name: str) -> str:
    """That of a hub name or a folder. Empty for a backbone that trains from scratch."""
    published = name not in BACKBONES and pretrained.is_source(name)
    return pretrained.architecture(name) if published else ""


def _backbone(config: ConfigDict) -> Backbone:
    options, dtype = config.backbone, runtime.compute_dtype(config.precision)
    if architecture := options.architecture or published_architecture(options.name):
        backbone, which = pretrained.build(architecture, dtype, options.remat), options.name
    else:
        check_choice("backbone.name", options.name, [*BACKBONES, pretrained.DEFAULT])
        if len(options.widths) not in (0, 4):
            raise UserError(f"backbone.widths needs one for each of 4 blocks: {options.widths}.")
        kind, which = BACKBONES[options.name], f"{options.name} with {options.pools} pools"
        backbone = kind(dtype, options.remat, options.widths or kind.widths, options.pools)
    if config.features.size < backbone.least_size:
        raise UserError(
            f"{which} needs features.size of at least "
            f"{backbone.least_size}, not {config.features.size}."
        )
    return backbone


def _check_head(config: ConfigDict, head: Head) -> None:
    name = config.head.name
    if config.features.kind not in head.feature_kinds:
        raise UserError(
            f"{name} compares the parts of images, which features.kind={config.features.kind} "
            f"does not give. Choose from: {', '.join(head.feature_kinds)}."
        )
    if config.features.kind == "pyramid" and max(config.features.grids) > config.data.image_size:
        raise UserError(f"features.grids is finer than images of {config.data.image_size} pixels.")
    if head.transductive and config.eval.self_training:
        raise UserError(f"{name} is transductive already: leave eval.self_training off.")
    if (config.train.unlabeled or config.eval.unlabeled) and type(head).recruit is Head.recruit:
        raise UserError(f"{name} has no semi-supervised form; ssformers and protonet have.")
