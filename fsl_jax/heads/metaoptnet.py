"""MetaOptNet-SVM (Lee et al., 2019): Crammer and Singer's multi-class SVM on the support."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.base import MaybeUnitHead, Vectors, check_episode, learned_factor, without_absent
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training

PROJECTION_PASSES = 8  # exact up to 9 classes; each pass drops about half of any more


class Machine(NamedTuple):
    weights: Array  # [N, C]
    present: Array  # [N]


class MetaOptNet(MaybeUnitHead):
    cost: float = option(0.1, least=1e-6)  # the SVM's C
    steps: int = option(60, 1, 100_000)
    scale: float = option(1.0)  # the paper's gamma, at the start

    def fit(self, support: Support) -> Machine:
        vectors, labels, _ = ops.examples(Support(support.tokens.vectors, support.mask))
        return Machine(self._dual(vectors, labels.T, support.present) @ vectors, support.present)

    @nn.compact
    def __call__(self, state: Machine, query: Vectors, training: Training | None = None) -> Scores:
        check_episode(state, query, Machine)
        scale = self.scale * learned_factor(self, "log_scale")
        logits = scale * query.vectors[:, 0] @ state.weights.T
        return Scores(without_absent(logits, state.present), {})

    @classmethod
    def untrained_options(cls, channels: int) -> dict[str, Any]:
        return {"unit": True, "cost": 1.0, "scale": 10.0}

    @property
    def usable_untrained(self) -> bool:
        return True

    @nn.nowrap
    def _dual(self, x: Array, labels: Array, present: Array) -> Array:
        """Eq. 10's alpha [N, M], by accelerated projected gradients, for vectors x [M, C].

        Its constraints say that each column of labels - alpha / cost is a distribution.
        """
        factors = [x @ x.T] if len(x) <= x.shape[1] else [x, x.T]
        gram = lax.stop_gradient(factors[0] if len(factors) == 1 else x.T @ x)
        rate = ops.inverse_norm(jnp.sum(gram * gram))  # that norm bounds the largest eigenvalue

        def step(carried: tuple[Array, Array], momentum: Array) -> tuple[Any, None]:
            alpha, previous = carried
            ahead = alpha + momentum * (alpha - previous)
            moved = ahead - rate * (jnp.linalg.multi_dot([ahead, *factors]) - labels)
            shares = _onto_simplex(labels - moved / self.cost, present[:, None])
            return (self.cost * (labels - shares) * labels.any(0), alpha), None

        count, start = jnp.arange(self.steps), jnp.zeros_like(labels)
        return lax.scan(step, (start, start), count / (count + 3))[0][0]


def _onto_simplex(x: Array, present: Array) -> Array:
    """The nearest distribution to each column of [N, M] (Michelot, 1986). It needs no sort."""
    active = jnp.broadcast_to(present, x.shape)
    for _ in range(min(len(x), PROJECTION_PASSES + 1)):
        lowered = x - (x.sum(0, where=active) - 1) / jnp.maximum(active.sum(0), 1)
        active &= lowered > 0
    return jnp.where(active, lowered, 0)
