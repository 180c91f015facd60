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


class MetaLearner(nn.Module):
    """Eq. 3: each position's mean correlation with the other map [Q, N, P] -> a fusion kernel."""

    kind: str
    reduction: int

    @nn.compact
    def __call__(self, correlation: Array, training: Training | None) -> Array:
        check_choice("head.fusion", self.kind, ("meta", "learned", "mean"))
        positions = correlation.shape[-1]
        if self.kind == "meta":
            hidden = nn.Dense(max(positions // self.reduction, 4), name="w1")(correlation)
            hidden = nn.relu(BatchNorm(name="bn")(hidden, training))
            return nn.Dense(positions, name="w2")(hidden)
        kernel = jnp.ones_like(correlation)
        if self.kind == "learned":
            kernel *= self.param("kernel", nn.initializers.ones, (positions,))
        return kernel


class CAN(Head):
    feature_kinds: ClassVar[tuple[str, ...]] = ("map", "pyramid")

    fusion: str = "meta"  # Table 2's CAN-NoML-1 is "mean", and CAN-NoML-2 is "learned"
    reduction: int = 6
    temperature: float = 0.025
    scale: float = 7.0

    @nn.compact
    def __call__(self, support: Support, query: Array, training: Training | None = None) -> Scores:
        """Neither Eq. 1's correlations [Q, N, P, P] nor the attended maps [Q, N, P, C] are built.

        The paper only ever takes weighted sums of correlations, and a weighted sum of cosines is
        one dot product with the weighted sum of the unit vectors.
        """
        check_episode(support, query)
        queries, positions, _ = query.shape
        maps = ops.class_maps(support)
        unit_maps = ops.normalize(maps)
        to_unit = ops.inverse_norm(jnp.sum(query * query, -1))[:, None]  # [Q, 1, P]

        def along_query(vectors: Array) -> Array:
            """[Q, N, C] -> their dot products with the query's unit vectors, [Q, N, P]."""
            return jnp.einsum("qic,qnc->qin", query, vectors).swapaxes(1, 2) * to_unit

        def attend(fused: Array) -> Array:
            return jax.nn.softmax(fused / (positions * self.temperature))  # Eq. 2

        # One meta-learner serves both directions. A map's kernel weighs the other's positions.
        meta = MetaLearner(self.fusion, self.reduction, name="fuse")
        with_mean_class = jnp.einsum("qic,nc->qin", query, unit_maps.mean(1)).swapaxes(1, 2)
        class_kernel = meta(with_mean_class * to_unit, training)
        mean_query = jnp.einsum("qi,qic->qc", to_unit[:, 0], query) / positions
        query_kernel = meta(jnp.einsum("qc,njc->qnj", mean_query, unit_maps), training)

        fused_maps = jnp.einsum("qnj,njc->nqc", query_kernel, unit_maps)
        query_attention = attend(along_query(fused_maps.swapaxes(0, 1)))
        # One pass over the query gives both of the sums that are taken over its positions.
        weights = jnp.concatenate([class_kernel * to_unit, 1 + query_attention], 1)
        fused_query, pooled_query = jnp.split(jnp.einsum("qni,qic->qnc", weights, query), 2, 1)
        class_attention = attend(jnp.einsum("qnc,njc->nqj", fused_query, unit_maps))
        pooled_class = jnp.einsum("nqj,njc->nqc", 1 + class_attention, maps).swapaxes(0, 1)

        logits = self.scale * ops.paired_cosine(pooled_query, pooled_class)  # Eq. 7
        chex.assert_shape(logits, (queries, len(maps)))
        extras = {
            "class_attention": class_attention.swapaxes(0, 1),
            "query_attention": query_attention,
            # Eq. 4. A position's cosine does not change under its own positive weight.
            "position_logits": self.scale * along_query(ops.normalize(pooled_class)),
        }
        return Scores(logits, extras)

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
