"""Multinomial logistic regression on unit vectors (Tian et al., 2020)."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax.heads.ridge import Ridge, regression


class Logistic(Ridge):
    penalty: float = 0.1  # scikit-learn's 1 / C
    scale: float = 1.0
    steps: int = 50

    def _kernel(self, vectors: Array, labels: Array, weights: Array) -> Array:
        """Newton's method with the softmax's curvature bounded by 1/2, and Nesterov's momentum.

        The bound (Böhning, 1992) makes every step a ridge regression with the same matrix.
        """
        solver, fitted = regression(vectors, weights, 2 * self.penalty)

        def step(state: tuple[Array, Array], momentum: Array) -> tuple[tuple[Array, Array], None]:
            targets, previous = state
            logits = fitted(targets + momentum * (targets - previous))
            return (logits + 2 * (labels - jax.nn.softmax(logits)), targets), None

        count, start = jnp.arange(self.steps), jnp.zeros_like(labels)
        (targets, _), _ = lax.scan(step, (start, start), count / (count + 3))
        return solver @ targets
