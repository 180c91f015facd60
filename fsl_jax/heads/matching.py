"""Matching Networks (Vinyals et al., 2016), without the full context embeddings."""

import jax
import jax.numpy as jnp
from jax import Array

from fsl_jax import ops
from fsl_jax.heads.base import VectorHead, check_episode, unit_support
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training


class Matching(VectorHead):
    scale: float = option(10.0)

    def __call__(self, support: Support, query: Array, training: Training | None = None) -> Scores:
        check_episode(support, query)
        vectors, real = unit_support(support)
        cosines = jnp.einsum("nsc,qc->nsq", vectors[:, :, 0], ops.normalize(query.mean(1)))
        attention = jax.nn.logsumexp(jnp.where(real, self.scale * cosines, ops.VERY_NEGATIVE), 1)
        # The mean of a class's attention, where the paper's sum would favour large classes.
        return Scores((attention - jnp.log(jnp.maximum(real.sum(1), 1))).T, {})
