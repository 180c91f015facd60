"""Fine-tuning (Dhillon et al., 2020): Adam on the support, and optionally on the queries too."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.base import check_episode, support_cross_entropy, without_absent
from fsl_jax.heads.linear import Linear
from fsl_jax.learners.base import Adapted, Learner, Params
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training

Weights = tuple[Params, Linear]


class FineTuning(Learner):
    # Each step on the support is then followed by one on the queries' entropy.
    transductive: bool = False  # type: ignore[misc]
    steps: int = option(25, 0, 100_000)
    learning_rate: float = option(5e-5)
    scale: float = option(1.0)

    def adapt(self, params: Params, support: Support) -> Weights:
        prototypes = ops.normalize(ops.prototypes(self.embedded(params, support)))
        start = params, Linear(prototypes, jnp.zeros(len(prototypes)))  # section 3.1
        return start if self.transductive else self._tuned(start, support)

    def __call__(self, state: Adapted, query: Array, training: Training | None = None) -> Scores:
        check_episode(state, query, Adapted)
        weights = state.params, state.classifier
        if self.transductive:
            weights = self._tuned(weights, state.support, query)
        return Scores(without_absent(self._logits(weights, query), state.support.present), {})

    @property
    def trainable(self) -> bool:
        return False

    def _logits(self, weights: Weights, tokens: Array) -> Array:
        params, classifier = weights
        return self.scale * classifier(ops.normalize(self.embed(params, tokens)))

    def _tuned(self, start: Weights, support: Support, query: Any = None) -> Weights:
        start, support, query = lax.stop_gradient((start, support, query))
        optimizer, images = optax.adam(self.learning_rate), lax.collapse(support.tokens, 0, 2)

        def on_support(weights: Weights) -> Array:
            return support_cross_entropy(self._logits(weights, images), support)

        def on_queries(weights: Weights) -> Array:  # section 3.2
            log_p = jax.nn.log_softmax(
                without_absent(self._logits(weights, query), support.present)
            )
            return -jnp.sum(jnp.exp(log_p) * log_p, 1).mean()

        def step(carried: tuple[Any, Any], _: None) -> tuple[Any, None]:
            weights, state = carried
            for loss in (on_support, on_queries)[: 1 + self.transductive]:
                update, state = optimizer.update(jax.grad(loss)(weights), state)
                weights = optax.apply_updates(weights, update)
            return (weights, state), None

        carried = start, optimizer.init(start)
        return lax.scan(step, carried, length=self.steps, unroll=self.blocks.unroll)[0][0]
