"""Prototypical Networks (Snell et al., 2017), with soft k-means (Ren et al., 2018)."""

import jax
import jax.numpy as jnp
from jax import Array

from fsl_jax import ops
from fsl_jax.errors import check_choice
from fsl_jax.heads.base import VectorHead, check_episode
from fsl_jax.types import Scores, Support, Training


class ProtoNet(VectorHead):
    metric: str = "euclidean"  # or "cosine"
    scale: float = 1.0

    def __call__(self, support: Support, query: Array, training: Training | None = None) -> Scores:
        check_episode(support, query)
        return Scores(self._logits(query[:, 0], ops.prototypes(support)), {})

    def recruit(self, support: Support, unlabeled: Array) -> Support:
        """One step of soft k-means. The refined prototypes become the support."""
        vectors, labels, _ = ops.examples(support)
        unlabeled = unlabeled.mean(1)
        soft_labels = jax.nn.softmax(self._logits(unlabeled, ops.prototypes(support)))
        weights = jnp.concatenate([labels, soft_labels]).T  # [N, NS + U]
        refined = weights @ jnp.concatenate([vectors, unlabeled]) / weights.sum(1, keepdims=True)
        return Support.full(refined[:, None, None])

    def _logits(self, vectors: Array, prototypes: Array) -> Array:
        check_choice("head.metric", self.metric, ("euclidean", "cosine"))
        if self.metric == "cosine":
            return self.scale * ops.cosine(vectors, prototypes)
        return -self.scale * ops.squared_distance(vectors, prototypes)
