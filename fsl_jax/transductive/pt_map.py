"""PT-MAP (Hu et al., 2021): a power transform, then class means by optimal transport."""

import math
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.errors import UserError
from fsl_jax.heads.base import Fitted, VectorHead, check_episode, without_absent
from fsl_jax.ops.transport import sinkhorn
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training

NEXT_TO_NOTHING = 1e-12  # an absent class's share, since Sinkhorn would divide by a true zero


class Powered(NamedTuple):
    vectors: Array  # [..., 1, C], of unit length


class PTMAP(VectorHead):
    """Gives every class an equal share of the queries, unless a caller gives their `shares`."""

    transductive: ClassVar[bool] = True

    power: float = option(0.5, 0.01, 1)
    centre: bool = True  # the support and the queries, each on its own mean
    sharpness: float = option(10.0, most=50)  # the paper's lambda
    steps: int = option(20, 1, 100_000)
    step_size: float = option(0.2, most=1)  # the paper's alpha
    sinkhorn_steps: int = option(5, 1, 100_000)  # in each step, which goes on from the one before

    def prepare(self, tokens: Array) -> Powered:
        """The power of the magnitude, so that signed features keep their negative half."""
        x = super().prepare(tokens)
        return Powered(ops.normalize(x * (jnp.abs(x) + 1e-6) ** (self.power - 1)))

    def __call__(self, state: Fitted, powered: Powered, training: Training | None = None) -> Scores:
        check_episode(state, powered)
        support, query = Support(state.tokens.vectors, state.mask), powered.vectors[:, 0]
        ways = len(support.tokens)
        shares: Any = self.get_variable("queries", "shares")
        if len(query) < ways and shares is None:
            raise UserError(
                f"pt_map shares the queries evenly among {ways} classes, and has only "
                f"{len(query)}. Give it more queries, or choose an inductive head."
            )
        if self.centre:
            centre = ops.masked_mean(ops.prototypes(support), support.present, 0)
            tokens = ops.normalize(support.tokens - centre)
            # Where a class has most of the queries, their own mean is nearly that class's.
            skew = 0 if shares is None else (shares - 1 / ways) @ ops.prototypes(support)
            support = Support(tokens, support.mask)
            query = ops.normalize(query - query.mean(0) + skew)
        shots = support.mask.sum((1, 2))[:, None]
        logits = self._transport(ops.prototypes(support), shots, query, shares)
        return Scores(without_absent(logits, support.present), {})

    def _transport(self, prototypes: Array, shots: Array, query: Array, shares: Any) -> Array:
        """A class mean is a mixture of the M prototypes and queries, and is held as its weights.

        Where M is below C, the loop therefore needs their Gram matrix alone.
        """
        ways, queries = len(prototypes), len(query)
        points = jnp.concatenate([prototypes, query])
        factors = [points @ points.T] if len(points) < points.shape[1] else [points, points.T]
        present = shots[:, 0] > 0
        shares = 1 / present.sum() if shares is None else shares
        supply, demand = jnp.ones(queries), jnp.where(present, queries * shares, NEXT_TO_NOTHING)
        own = jnp.eye(ways, len(points))

        def assign(mixture: Array, bias: Array) -> tuple[Array, Array, Array]:
            dots = jnp.linalg.multi_dot([mixture, *factors])  # [N, M]
            # Minus the squared distance, less the query's own norm, which no class changes.
            closeness = 2 * dots[:, ways:] - jnp.sum(dots * mixture, 1, keepdims=True)
            logits = self.sharpness * closeness + bias[:, None]  # [N, Q]
            best = ops.largest(without_absent(logits, present[:, None]), 0)
            logits = jnp.where(present[:, None], logits, best + math.log(NEXT_TO_NOTHING))
            plan, correction = sinkhorn(logits, supply, demand, self.sinkhorn_steps)
            return logits.T + correction, plan, bias + correction

        def step(_: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
            mixture, bias = carried
            _, plan, bias = assign(mixture, bias)
            members = jnp.concatenate([shots * jnp.eye(ways), plan], 1)
            estimate = members / jnp.maximum(members.sum(1, keepdims=True), 1)
            return mixture + self.step_size * (estimate - mixture), bias

        return assign(*lax.fori_loop(0, self.steps, step, (own, jnp.zeros(ways))))[0]
