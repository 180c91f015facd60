"""FRN (Wertheimer et al., 2021): how well a class's descriptors reconstruct a query's map."""

from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.base import Head, check_episode, learned_factor, without_absent
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training


class Pools(NamedTuple):
    """A descriptor q has the error |q|^2 + (left q) . (right q). D is the lesser of J and C."""

    left: Array  # [N, D, C]
    right: Array | None  # the same; None stands for the identity
    present: Array  # [N]


class FRN(Head):
    feature_kinds: ClassVar[tuple[str, ...]] = ("map", "pyramid")

    penalty: float = option(1.0, least=1e-4)  # e^alpha, at the start
    scale: float = option(1.0)  # the paper's gamma, at the start
    unit: bool = False  # scale each descriptor to unit length first

    def setup(self) -> None:
        self.factors = [learned_factor(self, name) for name in ("alpha", "beta", "log_scale")]

    def fit(self, support: Support) -> Pools:
        """The reconstruction is rho q H, where H is the ridge regression's hat matrix."""
        real = lax.collapse(support.mask, 1)
        pool = jnp.where(real[..., None], lax.collapse(self._descriptors(support.tokens), 1, 3), 0)
        (_, count, channels), (alpha, rho, _) = pool.shape, self.factors
        penalty = jnp.maximum(real.sum(1), 1) / channels * self.penalty * alpha + 1e-6
        if count < channels:  # Eq. 8
            gram = pool @ pool.mT
            inverse = rho * ops.ridge_inverse(gram, penalty)
            return Pools((inverse @ gram @ inverse - 2 * inverse) @ pool, pool, support.present)
        gram = pool.mT @ pool  # Eq. 10
        hat = rho * ops.ridge_inverse(gram, penalty) @ gram
        return Pools(hat @ hat - 2 * hat, None, support.present)

    def __call__(self, state: Pools, query: Array, training: Training | None = None) -> Scores:
        check_episode(state, query, Pools)
        query = self._descriptors(query)
        left = jnp.einsum("qpc,ndc->qpnd", query, state.left)
        right = query[:, :, None]
        if state.right is not None:
            right = jnp.einsum("qpc,ndc->qpnd", query, state.right)
        error = jnp.sum(query * query, -1, keepdims=True) + jnp.sum(left * right, -1)  # [Q, P, N]
        logits = -self.scale * self.factors[2] * error.mean(1)
        return Scores(without_absent(logits, state.present), {"error": error.mT})

    @classmethod
    def untrained_options(cls, channels: int) -> dict[str, Any]:
        return {"unit": True, "scale": 20.0, "penalty": channels / 16}

    @property
    def usable_untrained(self) -> bool:
        return True

    @nn.nowrap
    def _descriptors(self, tokens: Array) -> Array:
        return ops.normalize(tokens) if self.unit else tokens
