"""DeepEMD (Zhang et al., 2020): the earth mover's distance between two images' positions."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.base import Head, check_episode, without_absent
from fsl_jax.ops.transport import sinkhorn
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training


class DeepEMD(Head):
    feature_kinds: ClassVar[tuple[str, ...]] = ("map", "pyramid")

    scale: float = option(12.5)
    # 1 / the weight of Sinkhorn's entropy term. Beyond 50, its kernel leaves float32's range.
    sharpness: float = option(20.0, most=50)
    sinkhorn_steps: int = option(10, 1, 100_000)

    def __call__(self, support: Support, query: Array, training: Training | None = None) -> Scores:
        check_episode(support, query)
        maps = ops.class_maps(support)
        # One transport problem for each pair, with the pairs in the last axes to vectorise.
        supply = _masses(jnp.einsum("qic,nc->inq", query, maps.mean(1)))
        demand = _masses(jnp.einsum("njc,qc->jnq", maps, query.mean(1)))
        similarity = jnp.einsum("qic,njc->jinq", _standardize(query), _standardize(maps))
        problem = lax.stop_gradient((self.sharpness * similarity, supply, demand))
        flow, _ = sinkhorn(*problem, self.sinkhorn_steps)
        logits = self.scale * jnp.sum(flow * similarity, (0, 1)).T
        return Scores(without_absent(logits, support.present), {})


def _masses(response: Array) -> Array:
    """Cross-reference: a position weighs as much as it resembles the other image as a whole."""
    masses = jax.nn.relu(response) + 1e-3
    return masses / masses.sum(0)


def _standardize(tokens: Array) -> Array:
    return ops.normalize(tokens - tokens.mean(-1, keepdims=True))
