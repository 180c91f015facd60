"""DeepEMD (Zhang et al., 2020): the earth mover's distance between two images' positions."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.base import Fitted, Head, check_episode, without_absent
from fsl_jax.ops.transport import sinkhorn
from fsl_jax.options import option
from fsl_jax.types import Scores, Training


class Centred(NamedTuple):
    tokens: Array  # [..., P, C], each less the mean of its channels
    means: Array  # [..., P, 1]
    to_unit: Array  # [..., P, 1], 1 / each centred token's norm


class DeepEMD(Head):
    feature_kinds: ClassVar[tuple[str, ...]] = ("map", "pyramid")

    scale: float = option(12.5)
    # 1 / the weight of Sinkhorn's entropy term. Beyond 50, its kernel leaves float32's range.
    sharpness: float = option(20.0, most=50)
    sinkhorn_steps: int = option(10, 1, 100_000)

    def prepare(self, tokens: Array) -> Centred:
        means = tokens.mean(-1, keepdims=True)
        centred = tokens - means
        return Centred(centred, means, ops.inverse_norm(jnp.sum(centred**2, -1, keepdims=True)))

    def __call__(self, state: Fitted, query: Centred, training: Training | None = None) -> Scores:
        check_episode(state, query)
        maps = ops.masked_mean(state.tokens.tokens + state.tokens.means, state.mask, 1)
        unit_maps, vectors = ops.normalize(maps - maps.mean(-1, keepdims=True)), maps.mean(1)
        similarity = jnp.einsum("qic,njc->qinj", query.tokens, unit_maps) * query.to_unit[..., None]
        supply = query.tokens @ vectors.T + query.means * vectors.sum(-1)  # [Q, I, N]
        demand = jnp.einsum("qc,njc->qnj", (query.tokens + query.means).mean(1), maps)

        def closeness(similarity: Array, supply: Array, demand: Array) -> Array:
            """One pair's transport problem: [J, I], [I] and [J] -> the similarity that it moves."""
            problem = self.sharpness * similarity, _masses(supply), _masses(demand)
            flow, _ = sinkhorn(*lax.stop_gradient(problem), self.sinkhorn_steps)
            return jnp.vdot(flow, similarity)

        pairs = jnp.moveaxis(similarity, 1, -1), supply.swapaxes(1, 2), demand
        logits = self.scale * jax.vmap(jax.vmap(closeness))(*pairs)
        return Scores(without_absent(logits, state.present), {})


def _masses(response: Array) -> Array:
    """Cross-reference: a position weighs as much as it resembles the other image as a whole."""
    masses = jax.nn.relu(response) + 1e-3
    return masses / masses.sum()
