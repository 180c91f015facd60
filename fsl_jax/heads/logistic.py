"""Multinomial logistic regression on unit vectors (Tian et al., 2020)."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.ridge import Ridge, regression
from fsl_jax.options import option


class Logistic(Ridge):
    calibrated: ClassVar[bool] = False

    penalty: float = option(0.1, least=1e-4)  # scikit-learn's 1 / C
    scale: float = option(1.0)
    steps: int = option(50, 1, 100_000)

    @nn.nowrap
    def measured_scale(self, shots: float) -> None:
        """None is known: the scale measured for ridge regression does not carry over."""

    def _kernel(self, vectors: Array, labels: Array, weights: Array) -> Array:
        """Newton's method with the softmax's curvature bounded by 1/2, and Nesterov's momentum.

        The bound (Böhning, 1992) makes every step a ridge regression with the same matrix.
        """
        solver, fitted = regression(vectors, weights, 2 * self.penalty)
        present = labels.any(0)

        def step(state: tuple[Array, Array], momentum: Array) -> tuple[tuple[Array, Array], None]:
            targets, previous = state
            logits = fitted(targets + momentum * (targets - previous))
            errors = labels - ops.masked_softmax(logits, present)
            return (logits + 2 * errors, targets), None

        count, start = jnp.arange(self.steps), jnp.zeros_like(labels)
        (targets, _), _ = lax.scan(step, (start, start), count / (count + 3))
        return solver @ targets
