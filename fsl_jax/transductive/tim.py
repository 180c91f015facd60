"""Transductive Information Maximization, TIM-GD (Boudiaf et al., 2020)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.base import VectorHead, check_episode, unit_support, without_absent
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training


class TIM(VectorHead):
    """Moves the prototypes until the queries' labels are confident, and even over the classes."""

    transductive: ClassVar[bool] = True

    steps: int = option(50, 1, 100_000)
    learning_rate: float = option(0.01)
    scale: float = option(10.0)
    support_weight: float = option(0.1)  # of the cross-entropy
    marginal_weight: float = option(1.0)  # of H(Y), which assumes classes of about equal size
    conditional_weight: float = option(0.1)  # of H(Y | X)

    def __call__(self, support: Support, query: Array, training: Training | None = None) -> Scores:
        check_episode(support, query)
        support, query = unit_support(support), ops.normalize(query.mean(1))
        prototypes = self._moved_prototypes(*lax.stop_gradient((support, query)))
        logits = self.logits(prototypes, query).T
        return Scores(without_absent(logits, support.present), {})

    def logits(self, prototypes: Array, vectors: Array) -> Array:
        """[N, C] and unit vectors [B, C] -> [N, B]."""
        return self.scale * ops.normalize(prototypes) @ vectors.T

    def entropy(self, log_p: Array, support: Support, tilt: Array | float = 0.0) -> Array:
        """Of each column of log-probabilities [N, ...]. It is highest at exp(tilt) / N."""
        return -jnp.sum(jnp.exp(log_p) * (log_p - tilt), 0)

    def _moved_prototypes(self, support: Support, query: Array) -> Array:
        vectors, labels, _ = ops.examples(support)
        present = support.present
        shares = (labels / jnp.maximum(labels.sum(0), 1)).T / present.sum()  # equal per class
        images, labelled = jnp.concatenate([vectors, query]), len(vectors)
        optimizer = optax.adam(self.learning_rate)
        # A caller that has estimated the classes' shares of the queries [N] may give them.
        expected: Any = self.get_variable("queries", "shares")
        tilt = 0.0 if expected is None else jnp.log(len(expected) * expected)

        def loss(prototypes: Array) -> Array:
            logits = self.logits(prototypes, images)
            log_p = jax.nn.log_softmax(without_absent(logits, present[:, None]), 0)
            log_q = log_p[:, labelled:]  # [N, Q]
            marginal = jnp.log(jnp.exp(log_q).mean(1) + 1e-12)
            return (
                -self.support_weight * jnp.sum(shares * log_p[:, :labelled])
                - self.marginal_weight * self.entropy(marginal, support, tilt)
                + self.conditional_weight * self.entropy(log_q, support).mean()
            )

        def step(_: Array, carried: tuple[Array, Any]) -> tuple[Any, Any]:
            prototypes, state = carried
            update, state = optimizer.update(jax.grad(loss)(prototypes), state)
            return prototypes + update, state

        start = ops.prototypes(support)
        return lax.fori_loop(0, self.steps, step, (start, optimizer.init(start)))[0]
