"""Transductive Information Maximization, TIM-GD (Boudiaf et al., 2020)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.base import UnitHead, check_episode
from fsl_jax.types import Scores, Support, Training


class TIM(UnitHead):
    """Moves the prototypes until the queries' labels are confident, and even over the classes."""

    transductive: ClassVar[bool] = True

    steps: int = 50
    learning_rate: float = 0.01
    scale: float = 10.0
    support_weight: float = 0.1  # of the cross-entropy
    marginal_weight: float = 1.0  # of H(Y), which assumes about equally many queries per class
    conditional_weight: float = 0.1  # of H(Y | X)

    def __call__(self, support: Support, query: Array, training: Training | None = None) -> Scores:
        check_episode(support, query)
        prototypes = self._fit(*lax.stop_gradient((support, query[:, 0])))
        return Scores(self.scale * query[:, 0] @ ops.normalize(prototypes).T, {})

    def _fit(self, support: Support, query: Array) -> Array:
        vectors, labels, _ = ops.examples(support)
        shares = (labels / jnp.maximum(labels.sum(0), 1)).T / labels.shape[1]  # equal per class
        images, labelled = jnp.concatenate([vectors, query]), len(vectors)
        optimizer = optax.adam(self.learning_rate)

        def loss(prototypes: Array) -> Array:
            log_p = jax.nn.log_softmax(self.scale * ops.normalize(prototypes) @ images.T, 0)
            log_q = log_p[:, labelled:]  # [N, Q]
            marginal = jnp.exp(log_q).mean(1)
            return (
                -self.support_weight * jnp.sum(shares * log_p[:, :labelled])
                + self.marginal_weight * jnp.sum(marginal * jnp.log(marginal + 1e-12))
                - self.conditional_weight * jnp.sum(jnp.exp(log_q) * log_q) / len(query)
            )

        def step(_: Array, carried: tuple[Array, Any]) -> tuple[Any, Any]:
            prototypes, state = carried
            update, state = optimizer.update(jax.grad(loss)(prototypes), state)
            return prototypes + update, state

        start = ops.prototypes(support)
        return lax.fori_loop(0, self.steps, step, (start, optimizer.init(start)))[0]
