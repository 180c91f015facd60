"""PT-MAP (Hu et al., 2021): a power transform, then class means by optimal transport."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.errors import UserError
from fsl_jax.heads.base import VectorHead, check_episode
from fsl_jax.transport import sinkhorn
from fsl_jax.types import Scores, Support, Training


class PTMAP(VectorHead):
    """Gives every class an equal share of the queries."""

    transductive: ClassVar[bool] = True

    power: float = 0.5
    centre: bool = True  # the support and the queries, each on its own mean
    sharpness: float = 10.0  # the paper's lambda
    steps: int = 20
    step_size: float = 0.2  # the paper's alpha
    sinkhorn_steps: int = 5  # in each step, which goes on from the one before

    def prepare(self, tokens: Array) -> Array:
        """The power of the magnitude, so that signed features keep their negative half."""
        x = super().prepare(tokens)
        return ops.normalize(x * (jnp.abs(x) + 1e-6) ** (self.power - 1))

    def __call__(self, support: Support, query: Array, training: Training | None = None) -> Scores:
        check_episode(support, query)
        ways, query = len(support.tokens), query[:, 0]
        if len(query) < ways:
            raise UserError(
                f"pt_map shares the queries evenly among {ways} classes, and has only "
                f"{len(query)}. Give it more queries, or choose an inductive head."
            )
        if self.centre:
            tokens = ops.normalize(support.tokens - ops.prototypes(support).mean(0))
            support, query = Support(tokens, support.mask), ops.normalize(query - query.mean(0))
        shots = support.mask.sum((1, 2))[:, None]
        return Scores(self._transport(ops.prototypes(support), shots, query), {})

    def _transport(self, prototypes: Array, shots: Array, query: Array) -> Array:
        """A class mean is a mixture of the M prototypes and queries, and is held as its weights.

        Where M is below C, the loop therefore needs their Gram matrix alone.
        """
        ways, queries = len(prototypes), len(query)
        points = jnp.concatenate([prototypes, query])
        factors = [points @ points.T] if len(points) < points.shape[1] else [points, points.T]
        supply, demand = jnp.ones(queries), jnp.full(ways, queries / ways)
        own = jnp.eye(ways, len(points))

        def assign(mixture: Array, bias: Array) -> tuple[Array, Array, Array]:
            dots = jnp.linalg.multi_dot([mixture, *factors])  # [N, M]
            # Minus the squared distance, less the query's own norm, which no class changes.
            closeness = 2 * dots[:, ways:] - jnp.sum(dots * mixture, 1, keepdims=True)
            logits = self.sharpness * closeness + bias[:, None]  # [N, Q]
            plan, correction = sinkhorn(logits, supply, demand, self.sinkhorn_steps)
            return logits.T + correction, plan, bias + correction

        def step(_: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
            mixture, bias = carried
            _, plan, bias = assign(mixture, bias)
            members = jnp.concatenate([shots * jnp.eye(ways), plan], 1)
            estimate = members / members.sum(1, keepdims=True)
            return mixture + self.step_size * (estimate - mixture), bias

        return assign(*lax.fori_loop(0, self.steps, step, (own, jnp.zeros(ways))))[0]
