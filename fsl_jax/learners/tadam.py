"""TADAM (Oreshkin et al., 2018): the support's mean sets a scale and a shift for every layer."""

import flax.linen as nn
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from fsl_jax import ops
from fsl_jax.heads.base import learned_factor
from fsl_jax.heads.linear import Linear
from fsl_jax.learners.base import Adapted, Learner, Params
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training


class TaskEmbedding(nn.Module):
    """The task's vector -> one value for each of a layer's channels, times a post-multiplier."""

    width: int

    @nn.compact
    def __call__(self, task: Array) -> Array:
        x = nn.swish(nn.Dense(self.width)(task))
        for _ in range(2):
            x += nn.swish(nn.Dense(self.width)(x))
        return self.param("multiplier", nn.initializers.zeros, ()) * x


class TADAM(Learner):
    scale: float = option(1.0)  # the paper's alpha, at the start
    multiplier_weight: float = option(0.01)  # of the post-multipliers' squares, in the loss
    unit: bool = False  # scale the vectors to unit length

    @nn.compact
    def adapt(self, params: Params, support: Support) -> tuple[Params, Linear]:
        """FiLM after a normalisation layer is the same as a change of its scale and bias."""
        task = ops.masked_mean(ops.prototypes(self.embedded(params, support)), support.present, 0)
        flat = flatten_dict(params)
        for layer in [path[:-1] for path in flat if path[-1] == "scale"]:
            scale, bias = (*layer, "scale"), (*layer, "bias")
            gamma, beta = (
                TaskEmbedding(len(flat[scale]), name=".".join([*layer, name]))(task)
                for name in ("gamma", "beta")
            )
            flat[scale] *= 1 + gamma
            if bias in flat:
                flat[bias] = (1 + gamma) * flat[bias] + beta
        params = unflatten_dict(flat)
        prototypes = ops.prototypes(self.embedded(params, support))
        return params, Linear.nearest(prototypes, self.scale * learned_factor(self, "log_scale"))

    def loss(
        self, state: Adapted, query: Array, labels: Array, training: Training
    ) -> tuple[Array, Scores]:
        loss, scores = super().loss(state, query, labels, training)
        own = flatten_dict(self.variables["params"])
        squares = jnp.array([own[path] ** 2 for path in own if path[-1] == "multiplier"])
        return loss + self.multiplier_weight * squares.sum() / 2, scores

    @nn.nowrap
    def embed(self, params: Params, tokens: Array) -> Array:
        vectors = super().embed(params, tokens)
        return ops.normalize(vectors) if self.unit else vectors
