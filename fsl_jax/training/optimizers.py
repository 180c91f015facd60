"""A stage's options -> its optimiser. Schedules are in fractions of the stage."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from fsl_jax.config.settings import StageSettings
from fsl_jax.training.muon import muon


def learning_rate(stage: StageSettings) -> optax.Schedule:
    def schedule(step: Any) -> Array:
        progress = step / max(stage.steps, 1)
        factor = jnp.float32(1)
        decayed = jnp.clip((progress - stage.warmup) / (1 - stage.warmup), 0, 1)
        if stage.schedule == "cosine":
            factor = (1 + jnp.cos(jnp.pi * decayed)) / 2
        elif stage.schedule == "linear":
            factor = 1 - decayed
        else:
            for milestone, value in sorted(zip(stage.milestones, stage.factors, strict=True)):
                factor = jnp.where(step >= round(milestone * stage.steps), value, factor)
        warmed = jnp.minimum((step + 1) / max(stage.warmup * stage.steps, 1), 1)
        return stage.learning_rate * factor * warmed

    return schedule


def optimizer(stage: StageSettings, dtype: Any = jnp.float32) -> optax.GradientTransformation:
    """The stage's optimiser, for parameters that are grouped by part as in `Weights`.

    `dtype` is that of the backbone's operands, which Muon's products take on an accelerator.
    """
    rate, decay = learning_rate(stage), stage.weight_decay
    if stage.optimizer == "sgd":
        rule = optax.chain(optax.add_decayed_weights(decay), optax.sgd(rate, 0.9, nesterov=True))
    elif stage.optimizer == "adam":  # with the moments of SSFormers' released code
        rule = optax.chain(optax.add_decayed_weights(decay), optax.adam(rate, 0.5, 0.9))
    elif stage.optimizer == "adamw":
        rule = optax.adamw(rate, weight_decay=decay)
    else:
        rule = muon(rate, decay, dtype)
    slower_backbone = optax.masked(
        optax.scale(stage.backbone_rate), lambda parts: {part: part == "encoder" for part in parts}
    )
    return optax.chain(rule, slower_backbone)
