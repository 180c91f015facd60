"""Prototypical Networks (Snell et al., 2017), with soft k-means (Ren et al., 2018)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from fsl_jax import ops
from fsl_jax.heads.base import VectorHead, check_episode, without_absent
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training


class ProtoNet(VectorHead):
    calibrated: ClassVar[bool] = True

    metric: str = option("euclidean", choices=("euclidean", "cosine"))
    scale: float = option(1.0)

    def __call__(self, support: Support, query: Array, training: Training | None = None) -> Scores:
        check_episode(support, query)
        return Scores(self._logits(query.mean(1), support), {})

    def recruit(self, support: Support, unlabeled: Array) -> Support:
        """One step of soft k-means. The refined prototypes become the support."""
        vectors, labels, _ = ops.examples(support)
        unlabeled = unlabeled.mean(1)
        weights = jnp.concatenate([labels, self.memberships(unlabeled, support)]).T  # [N, NS + U]
        weights /= jnp.maximum(weights.sum(1, keepdims=True), 1)
        refined = weights @ jnp.concatenate([vectors, unlabeled])
        return Support(refined[:, None, None], support.present[:, None, None])

    def memberships(self, unlabeled: Array, support: Support) -> Array:
        """How much each unlabelled vector [U, C] counts in each class: [U, N]."""
        return jax.nn.softmax(self._logits(unlabeled, support))

    @classmethod
    def untrained_options(cls, channels: int) -> dict[str, Any]:
        """Features that never trained for Euclidean distances do better with cosines."""
        return {"metric": "cosine", "scale": 20.0}

    def _logits(self, vectors: Array, support: Support) -> Array:
        prototypes = ops.prototypes(support)
        if self.metric == "cosine":
            similarity = ops.cosine(vectors, prototypes)
        else:
            similarity = -ops.squared_distance(vectors, prototypes)
        return without_absent(self.scale * similarity, support.present)
