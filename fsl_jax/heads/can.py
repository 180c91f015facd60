"""CAN: Cross Attention Network for Few-shot Classification (Hou et al., 2019).

The paper's m positions per map are P here.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fsl_jax import ops
from fsl_jax.heads.base import Figure, Head, check_episode, cross_entropy, without_absent
from fsl_jax.layers import BatchNorm
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training, Variables


class MetaLearner(nn.Module):
    """Eq. 3: each position's mean correlation with the other map [Q, N, P] -> a fusion kernel."""

    kind: str
    reduction: int

    @nn.compact
    def __call__(self, correlation: Array, training: Training | None) -> Array:
        positions = correlation.shape[-1]
        if self.kind == "meta":
            hidden = nn.Dense(max(positions // self.reduction, 4), name="w1")(correlation)
            hidden = nn.relu(BatchNorm(name="bn")(hidden, training))
            return nn.Dense(positions, name="w2")(hidden)
        kernel = jnp.ones_like(correlation)
        if self.kind == "learned":
            kernel *= self.param("kernel", nn.initializers.ones, (positions,))
        return kernel


class Maps(NamedTuple):
    tokens: Array  # [..., P, C]
    to_unit: Array  # [..., P], 1 / each token's norm


class Classes(NamedTuple):
    maps: Array  # [N, P, C], the mean of each class's maps
    unit_maps: Array  # the same, with unit tokens
    present: Array  # [N]


class CAN(Head):
    feature_kinds: ClassVar[tuple[str, ...]] = ("map", "pyramid")
    paper_recipes: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "paper": ("mini_imagenet", "tiered_imagenet")
    }

    # Table 2's CAN-NoML-1 is "mean", and CAN-NoML-2 is "learned".
    fusion: str = option("meta", choices=("meta", "learned", "mean"))
    reduction: int = option(6, least=1)
    temperature: float = option(0.025, least=1e-6)
    scale: float = option(7.0)

    def prepare(self, tokens: Array) -> Maps:
        return Maps(tokens, ops.inverse_norm(jnp.sum(tokens * tokens, -1)))

    def fit(self, support: Support) -> Classes:
        maps = ops.masked_mean(support.tokens.tokens, support.mask, 1)
        return Classes(maps, ops.normalize(maps), support.present)

    @nn.compact
    def __call__(self, state: Classes, prepared: Maps, training: Training | None = None) -> Scores:
        """Neither Eq. 1's correlations [Q, N, P, P] nor the attended maps [Q, N, P, C] are built.

        The paper only ever takes weighted sums of correlations, and a weighted sum of cosines is
        one dot product with the weighted sum of the unit vectors.
        """
        check_episode(state, prepared, Classes)
        maps, unit_maps, present = state
        query, to_unit = prepared.tokens, prepared.to_unit[:, None]  # [Q, P, C] and [Q, 1, P]
        queries, positions, channels = query.shape
        chex.assert_shape(maps, (None, positions, channels))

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
        return Scores(without_absent(logits, present), extras)

    def loss(
        self, state: Classes, query: Maps, labels: Array, training: Training
    ) -> tuple[Array, Scores]:
        """Eq. 5: every position of the query must be classified correctly."""
        scores = self(state, query, training)
        logits = scores.extras["position_logits"].swapaxes(1, 2)
        return cross_entropy(without_absent(logits, state.present), labels), scores

    def global_tokens(self, query: Array, scores: Scores, labels: Array) -> Array:
        """Eq. 6 reads the query map as attended for its true class."""
        attention = scores.extras["query_attention"][jnp.arange(len(query)), labels]
        return query * (1 + attention[..., None])

    @classmethod
    def untrained_options(cls, channels: int) -> dict[str, Any]:
        return {"fusion": "mean"}

    @classmethod
    def from_torch(cls, state: dict[str, Any]) -> tuple[dict[str, Any], Variables]:
        def dense(layer: str) -> dict[str, Any]:
            kernel, bias = (state.pop(f"cam.{layer}.{leaf}") for leaf in ("weight", "bias"))
            return {"kernel": kernel[:, :, 0, 0].T, "bias": bias}

        if sum(key.startswith("cam.") for key in state) < 8:
            return {}, {}
        leaves = "weight", "bias", "running_mean", "running_var"
        scale, bias, mean, var = (state.pop(f"cam.conv1.bn.{leaf}") for leaf in leaves)
        params = {
            "w1": dense("conv1.conv"),
            "bn": {"scale": scale, "bias": bias},
            "w2": dense("conv2"),
        }
        statistics = {"bn": {"mean": mean, "var": var}}
        return {}, {"params": {"fuse": params}, "batch_stats": {"fuse": statistics}}

    @property
    def drawn_as(self) -> Figure:
        return Figure.CROSS_ATTENTION
