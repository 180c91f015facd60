"""CAN: Cross Attention Network for Few-shot Classification (Hou et al., 2019).

The paper's m positions per map are P here.
"""

from typing import ClassVar

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fsl_jax import ops
from fsl_jax.errors import check_choice
from fsl_jax.heads.base import Head, check_episode, cross_entropy
from fsl_jax.layers import BatchNorm
from fsl_jax.types import Scores, Support, Training


class Fusion(nn.Module):
    """Eq. 2 and 3: correlations [Q, N, P, P] of own with other positions -> attention [Q, N, P]."""

    kind: str
    reduction: int
    temperature: float

    @nn.compact
    def __call__(self, correlation: Array, training: Training | None) -> Array:
        check_choice("head.fusion", self.kind, ("meta", "learned", "mean"))
        positions = correlation.shape[-1]
        if self.kind == "meta":
            hidden = nn.Dense(max(positions // self.reduction, 4), name="w1")(correlation.mean(2))
            hidden = nn.relu(BatchNorm(name="bn")(hidden, training))
            kernel = nn.Dense(positions, name="w2")(hidden)[:, :, None]
        elif self.kind == "learned":
            kernel = self.param("kernel", nn.initializers.ones, (positions,))
        else:
            kernel = jnp.ones(positions)
        return jax.nn.softmax((correlation * kernel).mean(-1) / self.temperature)


class CAN(Head):
    feature_kinds: ClassVar[tuple[str, ...]] = ("map", "pyramid")

    fusion: str = "meta"  # Table 2's CAN-NoML-1 is "mean", and CAN-NoML-2 is "learned"
    reduction: int = 6
    temperature: float = 0.025
    scale: float = 7.0

    @nn.compact
    def __call__(self, support: Support, query: Array, training: Training | None = None) -> Scores:
        check_episode(support, query)
        maps, unit_query = ops.class_maps(support), ops.normalize(query)
        correlation = jnp.einsum("qic,njc->qnij", unit_query, ops.normalize(maps))  # Eq. 1
        fuse = Fusion(self.fusion, self.reduction, self.temperature, name="fuse")
        class_attention = fuse(correlation.swapaxes(2, 3), training)
        query_attention = fuse(correlation, training)

        # The attended maps [Q, N, P, C] are never built. Pooling one is a weighted sum of its
        # positions, so its dot products follow from the correlations, and its norm from the
        # plain map's Gram matrix.
        class_weights = jax.vmap(_pooling_weights, (1, 0), 1)(1 + class_attention, maps)
        query_weights = jax.vmap(_pooling_weights)(1 + query_attention, query)
        # Eq. 4. A position's cosine does not change under its own positive weight.
        position_logits = self.scale * (correlation * class_weights[:, :, None]).sum(-1)
        logits = (position_logits * query_weights).sum(-1)  # Eq. 7
        chex.assert_shape(logits, (len(query), len(maps)))
        extras = {"class_attention": class_attention, "query_attention": query_attention}
        return Scores(logits, extras | {"position_logits": position_logits})

    def loss(
        self, support: Support, query: Array, labels: Array, training: Training
    ) -> tuple[Array, Scores]:
        """Eq. 5: every position of the query must be classified correctly."""
        scores = self(support, query, training)
        return cross_entropy(scores.extras["position_logits"].swapaxes(1, 2), labels), scores

    def global_tokens(self, query: Array, scores: Scores, labels: Array) -> Array:
        """Eq. 6 reads the query map as attended for its true class."""
        attention = scores.extras["query_attention"][jnp.arange(len(query)), labels]
        return query * (1 + attention[..., None])


def _pooling_weights(attention: Array, feature_map: Array) -> Array:
    """Weights [A, P] that sum a map's unit vectors [P, C] to each attended map's unit vector."""
    gram = feature_map @ feature_map.T
    pooled_scale = ops.inverse_norm(jnp.sum(attention @ gram * attention, -1, keepdims=True))
    return attention * pooled_scale / ops.inverse_norm(jnp.sum(feature_map * feature_map, -1))
