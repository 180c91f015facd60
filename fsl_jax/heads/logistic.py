"""Multinomial logistic regression on unit vectors (Tian et al., 2020)."""

from collections.abc import Callable
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.ridge import Ridge, regression
from fsl_jax.options import option

MOST_LOGITS = 2**22  # of the support, at once


class Logistic(Ridge):
    calibrated: ClassVar[bool] = False

    penalty: float = option(1.0, least=1e-4)  # scikit-learn's 1 / C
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
        (examples, channels), ways = vectors.shape, labels.shape[1]
        classes, present = (
            jnp.arange(examples) // (examples // ways),
            weights.reshape(ways, -1).any(1),
        )

        def targets(logits: Array, classes: Array) -> Array:
            return logits + 2 * (nn.one_hot(classes, ways) - ops.masked_softmax(logits, present))

        if examples * ways <= MOST_LOGITS:
            return solver @ self._iterate(lambda y: targets(fitted(y), classes), (examples, ways))
        # Iterate on the kernel, a block of examples at a time. Padding has a zero in the solver.
        size = MOST_LOGITS // ways
        blocks = [
            jnp.pad(x, [(0, -examples % size)] + [(0, 0)] * (x.ndim - 1)).reshape(
                -1, size, *x.shape[1:]
            )
            for x in (vectors, solver.T, classes)
        ]

        def improved(kernel: Array) -> Array:
            def add(total: Array, block: list[Array]) -> tuple[Array, None]:
                own_vectors, own_solver, own_classes = block
                return total + own_solver.T @ targets(own_vectors @ kernel, own_classes), None

            return lax.scan(add, jnp.zeros_like(kernel), blocks)[0]

        return self._iterate(improved, (channels, ways))

    def _iterate(self, improved: Callable[[Array], Array], shape: tuple[int, int]) -> Array:
        def step(state: tuple[Array, Array], momentum: Array) -> tuple[tuple[Array, Array], None]:
            current, previous = state
            return (improved(current + momentum * (current - previous)), current), None

        count, start = jnp.arange(self.steps), jnp.zeros(shape)
        return lax.scan(step, (start, start), count / (count + 3))[0][0]
