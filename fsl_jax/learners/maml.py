"""MAML (Finn et al., 2017): weights from which a few steps on the support give a good model."""

import jax
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.base import support_cross_entropy
from fsl_jax.heads.linear import Linear
from fsl_jax.learners.base import Learner, Params
from fsl_jax.options import option
from fsl_jax.types import Support


class MAML(Learner):
    steps: int = option(5, 1, 1000)
    learning_rate: float = option(0.01)
    first_order: bool = False

    def adapt(self, params: Params, support: Support) -> tuple[Params, Linear]:
        images = lax.collapse(support.tokens, 0, 2)

        def loss(weights: tuple[Params, Linear]) -> Array:
            params, classifier = weights
            return support_cross_entropy(classifier(self.embed(params, images)), support)

        channels = jax.eval_shape(self.embed, params, images).shape[1]
        start = params, Linear.zeros(len(support.mask), channels)
        return ops.descend(
            loss, start, self.steps, self.learning_rate, self.first_order, self.blocks.unroll
        )
