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
        pool, real = (lax.collapse(x, 1, 3).swapaxes(0, 1) for x in (state.tokens.unit, state.mask))
        # A CPU is fastest with one flat product, and the axis to sort along in front.
        similarity = lax.collapse(pool, 0, 2) @ lax.collapse(query.unit, 0, 2).T
        nearest = _largest(similarity.reshape(*real.shape, -1), real, self.neighbours)
        nearest = nearest.reshape(*nearest.shape[:2], *query.unit.shape[:2])  # [k, N, Q, P]
        # A class with fewer descriptors than `neighbours` averages those that it has.
        has = jnp.arange(self.neighbours)[:, None] < real.sum(0)
        logits = ops.masked_mean(nearest.mean(-1), has, 0).T
        return Scores(without_absent(self.scale * logits, state.present), {})


def _largest(x: Array, real: Array, count: int) -> Array:
    """x [J, N, I] and real [J, N] -> the `count` largest along J, [count, N, I].

    It is an insertion sort of all the columns at once, which vectorises as `top_k` does not.
    """

    def insert(j: Array, top: list[Array]) -> list[Array]:
        new = jnp.where(real[j, :, None], x[j], BELOW_ANY_COSINE)
        candidates = [new, *(jnp.minimum(new, above) for above in top[:-1])]
        return list(map(jnp.maximum, top, candidates, strict=True))

    lowest = jnp.full_like(x[0], BELOW_ANY_COSINE)
    return jnp.stack(lax.fori_loop(0, len(x), insert, [lowest] * count, unroll=6))
