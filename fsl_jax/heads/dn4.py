"""DN4 (Li et al., 2019): each position of the query votes through its neighbours in a class."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.base import Fitted, Head, check_episode, without_absent
from fsl_jax.options import option
from fsl_jax.types import Scores, Training

BELOW_ANY_COSINE = -2.0


class Descriptors(NamedTuple):
    unit: Array  # [..., P, C]


class DN4(Head):
    feature_kinds: ClassVar[tuple[str, ...]] = ("map", "pyramid")

    neighbours: int = option(3, 1, 100)
    scale: float = option(30.0)

    def prepare(self, tokens: Array) -> Descriptors:
        return Descriptors(ops.normalize(tokens))

    def __call__(
        self, state: Fitted, query: Descriptors, training: Training | None = None
    ) -> Scores:
        check_episode(state, query)
        pool, real = lax.collapse(state.tokens.unit, 1, 3), lax.collapse(state.mask, 1, 3)
        similarity = jnp.einsum("qpc,njc->qpnj", query.unit, pool)
        similarity = jnp.where(real, similarity, BELOW_ANY_COSINE)
        # A class with fewer descriptors than `neighbours` averages those that it has.
        count = jnp.clip(real.sum(1), 1, self.neighbours)
        nearest = _sum_of_largest(similarity, count, self.neighbours) / count
        return Scores(without_absent(self.scale * nearest.mean(1), state.present), {})


def _sum_of_largest(x: Array, count: Array, most: int) -> Array:
    """Along the last axis. Peeling off a few maxima vectorises, as sorting cannot."""
    total = jnp.zeros(())
    for _ in range(most):
        largest = ops.largest(x, -1)
        ties = x == largest[..., None]
        taken = jnp.minimum(ties.sum(-1, dtype=x.dtype), count)
        total, count = total + taken * largest, count - taken
        x = jnp.where(ties, BELOW_ANY_COSINE, x)
    return total
