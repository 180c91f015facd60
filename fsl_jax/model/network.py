"""A model with its weights, and the one way to reopen it with another head or other options."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
from ml_collections import ConfigDict

from fsl_jax import heads
from fsl_jax.config import checks, defaults, loading, recipes
from fsl_jax.config.settings import Settings
from fsl_jax.data.settings import FEATURES
from fsl_jax.errors import UserError, some
from fsl_jax.heads.variables import init_variables, variable_shapes
from fsl_jax.model import building
from fsl_jax.model.encoder import Encoder
from fsl_jax.runtime import parallel, precision
from fsl_jax.types import Bound, Variables, Weights

MODEL_OPTIONS = ("head.", "features.", "precision")  # what training does not fix


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """What `eval`, `report` and `predict` work with: from a run, the hub, or a saved classifier."""

    config: ConfigDict
    weights: Weights
    training_classes: tuple[str, ...] = ()

    @functools.cached_property
    def settings(self) -> Settings:
        return checks.settings(self.config)

    @functools.cached_property
    def model(self) -> building.Model:
        return building.build(self.settings, len(self.training_classes))

    @functools.cached_property
    def encoder(self) -> Bound:
        return Bound(self.model.encoder, parallel.replicate(self.weights["encoder"]))

    @property
    def head(self) -> Bound:
        return self.model.bound_head(self.weights)

    @property
    def whole_encoder(self) -> Bound:
        return self.encoder._replace(module=self.model.whole_encoder)

    @property
    def image_size(self) -> int:
        """The side at which photos are read: as in training, unless the weights know better."""
        settings = self.settings
        return settings.features.size if self.model.encoder.enlarges else settings.data.image_size

    @functools.cached_property
    def token_shape(self) -> tuple[int, ...]:
        """The shape [P, C] of one image's tokens."""
        return self._shape_from(self.model.encoder)

    def _shape_from(self, encoder: Encoder) -> tuple[int, ...]:
        image = encoder.input_like(1, self.image_size)
        return jax.eval_shape(encoder.apply, self.weights["encoder"], image).shape[1:]

    def changed(self, overrides: Mapping[str, Any], also: tuple[str, ...] = ()) -> Network:
        """This network with other options. A new head takes a form that needs no training.

        Args:
            overrides: Dotted options, as for `loading.override`.
            also: The beginnings of the options that the caller can use, beside `MODEL_OPTIONS`.
        """
        if not overrides:
            return self
        config, allowed = loading.from_stored(self.config.to_dict()), (*MODEL_OPTIONS, *also)
        if "data." in also:
            _switch_data(config, overrides.get("data.name", config.data.name))
        name = overrides.get("head.name", config.head.name)
        if other_head := name != config.head.name:
            self._switch_head(config, name)
        loading.override(config, overrides)  # first, so that a misspelt option is called that
        if fixed := [option for option in overrides if not option.startswith(allowed)]:
            raise UserError(
                f"{some(fixed)} was fixed by training, or has no effect on this command, which "
                f"takes {', '.join(start + '*' * start.endswith('.') for start in allowed)}."
            )
        network = dataclasses.replace(self, config=config)
        head = network._head_variables({} if other_head else self.weights["head"])
        return dataclasses.replace(network, weights=self.weights | {"head": head})

    def _switch_head(self, config: ConfigDict, name: str) -> None:
        """Drop what the run chose for its own head, and this one cannot use."""
        head = heads.find(name)
        defaults.switch_head(config, name)
        channels = self._shape_from(self.model.whole_encoder)[-1]
        config.head.update(head.untrained_options(channels))
        if head.transductive:
            config.eval.self_training = False
        if not head.semi_supervised():
            for section in (config.train, config.eval):
                section.update(unlabeled=0, distractors=0)

    def _head_variables(self, trained: Variables) -> Variables:
        head, token_shape = self.model.head, self.token_shape
        if not (needed := variable_shapes(head, token_shape)):
            return {}
        if building.shapes(needed) == building.shapes(trained):
            return trained
        if not trained and head.usable_untrained:
            init = precision.exact(lambda key: init_variables(head, key, token_shape))
            return jax.device_get(jax.jit(init)(jax.random.key(0)))
        raise UserError(
            f"{self.config.head.name} with these options has parameters that need training. "
            "Train them in a new run, which --config.backbone.from_run=RUN starts from an earlier "
            "one, or choose a head without any, such as ridge."
        )


def _switch_data(config: ConfigDict, name: str) -> None:
    """The recipe matters: one on pretrained weights stores its images larger."""
    if name != config.data.name:
        if FEATURES in (name, config.data.name):
            raise UserError(
                f"A run on {config.data.name} cannot be tested on {name}: one is images and the "
                "other features. `fsl-jax embed` makes features, and "
                "--config=configs/protonet.py:features tests them."
            )
        spec = f"{name},{config.recipe}" if config.recipe in recipes.RECIPES else name
        config.data = recipes.recipe(config.head.name, spec).data
