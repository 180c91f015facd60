"""Ridge regression onto one-hot labels: R2D2 (Bertinetto et al., 2019)."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fsl_jax import ops
from fsl_jax.heads.base import UnitHead, Vectors, check_episode, without_absent
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training


class Linear(NamedTuple):
    """The classifier that a support gives."""

    centre: Array  # [C]; stands in for an unpenalised bias
    kernel: Array  # [C, N]
    present: Array  # [N]


class Ridge(UnitHead):
    """Fits a linear classifier to the support's unit vectors, in closed form."""

    calibrated: ClassVar[bool] = True

    penalty: float = option(1.0, least=1e-4)  # on the squared norm of the kernel
    scale: float = option(10.0)

    def prepare(self, tokens: Array) -> Vectors:
        return Vectors(super().prepare(tokens))

    def fit(self, support: Support) -> Linear:
        vectors, labels, real = ops.examples(Support(support.tokens.vectors, support.mask))
        # Every class weighs the same in all, however many examples it has.
        real = real.reshape(len(support.mask), -1)
        shots = real.sum(1, keepdims=True)
        weights = (real * shots.mean(where=shots > 0) / jnp.maximum(shots, 1)).ravel()
        centre = weights @ vectors / weights.sum()
        return Linear(centre, self._kernel(vectors - centre, labels, weights), support.present)

    def __call__(self, state: Linear, query: Vectors, training: Training | None = None) -> Scores:
        check_episode(state, query, Linear)
        logits = self.scale * (query.vectors[:, 0] - state.centre) @ state.kernel
        return Scores(without_absent(logits, state.present), {})

    @nn.nowrap
    def measured_scale(self, shots: float) -> float | None:
        """Ridge regression shrinks its outputs more, the fewer the shots.

        The law is fitted to DINOv2 on the validation classes of CIFAR-FS, where it hardly depends
        on the number of classes.
        """
        return 36 * min(shots, 30) ** -0.35 / self.scale

    def _kernel(self, vectors: Array, labels: Array, weights: Array) -> Array:
        """A product with the labels [M, N] is a sum within each class. They are never built."""
        solver, _ = regression(vectors, weights, self.penalty)
        return solver.reshape(len(solver), labels.shape[1], -1).sum(2)


def regression(
    vectors: Array, weights: Array, penalty: float
) -> tuple[Array, Callable[[Array], Array]]:
    """Weighted ridge regression on vectors [M, C], for any targets [M, N].

    Returns the matrix [C, M] that takes targets to their kernel, and a function that takes them to
    their fitted values. Both work in the smaller of M and C dimensions.
    """
    examples, channels = vectors.shape
    root = jnp.sqrt(weights)
    x = root[:, None] * vectors
    if examples <= channels:  # Woodbury's identity
        inverse = ops.ridge_inverse(x @ x.T, penalty) * root
        hat = vectors @ x.T @ inverse
        return x.T @ inverse, lambda targets: hat @ targets
    solver = ops.ridge_inverse(x.T @ x, penalty) @ x.T * root
    return solver, lambda targets: vectors @ (solver @ targets)
