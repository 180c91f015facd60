"""Meta-Baseline (Chen et al., 2021): cosines with the prototypes, at a learned scale."""

import flax.linen as nn
from jax import Array

from fsl_jax import ops
from fsl_jax.heads.base import VectorHead, check_episode, learned_factor, without_absent
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training


class MetaBaseline(VectorHead):
    scale: float = option(10.0)  # the paper's tau, at the start

    @nn.compact
    def __call__(self, support: Support, query: Array, training: Training | None = None) -> Scores:
        check_episode(support, query)
        scale = self.scale * learned_factor(self, "log_scale")
        logits = scale * ops.cosine(query.mean(1), ops.prototypes(support))
        return Scores(without_absent(logits, support.present), {})

    @property
    def usable_untrained(self) -> bool:
        return True
