"""DN4 (Li et al., 2019): each position of the query votes through its neighbours in a class."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.base import Head, check_episode
from fsl_jax.types import Scores, Support, Training

BELOW_ANY_COSINE = -2.0


class DN4(Head):
    feature_kinds: ClassVar[tuple[str, ...]] = ("map", "pyramid")

    neighbours: int = 3
    scale: float = 30.0

    def prepare(self, tokens: Array) -> Array:
        return ops.normalize(tokens)

    def __call__(self, support: Support, query: Array, training: Training | None = None) -> Scores:
        check_episode(support, query)
        pool, real = lax.collapse(support.tokens, 1, 3), lax.collapse(support.mask, 1, 3)
        similarity = jnp.einsum("njc,qpc->njqp", pool, query)
        similarity = jnp.where(real[..., None, None], similarity, BELOW_ANY_COSINE)
        # A class with fewer descriptors than `neighbours` averages those that it has.
        count = jnp.clip(real.sum(1), 1, self.neighbours)[:, None, None]
        nearest = _sum_of_largest(similarity, count, self.neighbours) / count
        return Scores(self.scale * nearest.mean(-1).T, {})


def _sum_of_largest(x: Array, count: Array, most: int) -> Array:
    """Along axis 1. Peeling off a few maxima vectorises over the other axes, as sorting cannot."""
    total = jnp.zeros(())
    for _ in range(most):
        largest = x.max(1)
        ties = x == largest[:, None]
        taken = jnp.minimum(ties.sum(1, dtype=x.dtype), count)
        total, count = total + taken * largest, count - taken
        x = jnp.where(ties, BELOW_ANY_COSINE, x)
    return total
