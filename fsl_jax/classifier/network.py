"""The encoder and head behind a classifier: published, from a finished run, or as saved."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from fsl_jax import heads, parallel
from fsl_jax import model as models
from fsl_jax.backbones import pretrained
from fsl_jax.config import checks, loading
from fsl_jax.config.defaults import defaults
from fsl_jax.errors import UserError, some
from fsl_jax.inference import Bound
from fsl_jax.types import Variables, Weights

DEFAULT_HEAD = "ridge"
UNTRAINED: dict[str, dict[str, Any]] = {  # options for a head that the network did not train with
    "can": {"fusion": "mean"},
    "protonet": {"metric": "cosine", "scale": 20.0},
}
OPTIONS = ("head.", "features.", "precision")


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    config: ConfigDict
    weights: Weights  # of the encoder and the head

    @functools.cached_property
    def model(self) -> models.Model:
        return models.build(self.config, training_classes=1)

    @functools.cached_property
    def encoder(self) -> Bound:
        return Bound(self.model.encoder, parallel.replicate(self.weights["encoder"]))

    @property
    def head(self) -> Bound:
        return Bound(self.model.head, self.weights.get("head", {}))

    @property
    def image_size(self) -> int:
        """The side at which photos are read: as in training, unless the weights know better."""
        published = self.model.encoder.backbone.published
        return int(self.config.features.size if published else self.config.data.image_size)

    def changed(self, options: Mapping[str, Any]) -> "Network":
        """With other options. A head that was not trained here takes a form that needs none."""
        if not options:
            return self
        config, before = loading.from_stored(self.config.to_dict()), self.config.head.name
        name = options.get("head.name", before)
        if name != before:
            models.suit_head(config, heads.find(name))
            loading.override(config, {"head.name": name})
            config.head.update(self._untrained_options(name))
        loading.override(config, options)
        if fixed := [option for option in options if not option.startswith(OPTIONS)]:
            raise UserError(
                f"{some(fixed)} has no effect on a classifier. It takes options under head and "
                "features, and precision."
            )
        checks.check_options(config)
        network = Network(config, self.weights)
        head = network._head_variables(self.head.variables if name == before else {})
        return Network(config, {"encoder": self.weights["encoder"], "head": head})

    @functools.cached_property
    def token_shape(self) -> tuple[int, ...]:
        """[P, C]."""
        image = jax.ShapeDtypeStruct((1, self.image_size, self.image_size, 3), "uint8")
        return jax.eval_shape(self.model.encoder.apply, self.weights["encoder"], image).shape[1:]

    def _untrained_options(self, head: str) -> dict[str, Any]:
        if head == "ssformers":
            return {"near_identity": True, "key_width": self.token_shape[-1]}
        return UNTRAINED.get(head, {})

    def _head_variables(self, trained: Variables) -> Variables:
        init = functools.partial(
            models.init_head, self.model.head, jax.random.key(0), self.token_shape
        )
        if not (needed := jax.eval_shape(init)):
            return {}
        if models.shapes(needed) == models.shapes(trained):
            return trained
        if not trained and getattr(self.model.head, "near_identity", False):
            return jax.device_get(jax.jit(init)())
        raise UserError(
            f"{self.config.head.name} with these options has parameters that need training. "
            "Train it, and give that run as the model; or choose a head without any, such as "
            f"{DEFAULT_HEAD}."
        )


def open_network(source: str) -> Network:
    """That of a finished run, a hub name, or a folder with published weights."""
    if "://" in source or Path(source, "checkpoints").expanduser().is_dir():
        from fsl_jax.workdir import Workdir  # Orbax is slow to import

        config, weights, _ = Workdir(source).trained()
        return Network(config, {part: weights[part] for part in ("encoder", "head")})
    config = defaults(DEFAULT_HEAD)
    config.backbone.update(name=source, architecture=pretrained.architecture(source))
    config.features.size = config.data.image_size = pretrained.SIZE
    backbone = pretrained.build(config.backbone.architecture)
    return Network(config, {"encoder": pretrained.encoder_variables(source, backbone), "head": {}})
