"""Ridge regression onto one-hot labels: R2D2 (Bertinetto et al., 2019)."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.scipy import linalg

from fsl_jax import ops
from fsl_jax.heads.base import UnitHead, check_episode
from fsl_jax.types import Scores, Support, Training


class Ridge(UnitHead):
    penalty: float = 1.0  # on the squared norm of the kernel
    scale: float = 10.0

    def __call__(self, support: Support, query: Array, training: Training | None = None) -> Scores:
        check_episode(support, query)
        centre, kernel = self.fit(support)
        return Scores(self.scale * (query[:, 0] - centre) @ kernel, {})

    def fit(self, support: Support) -> tuple[Array, Array]:
        """The centre [C] and kernel [C, N] of the linear classifier. No query enters them."""
        vectors, labels, _ = ops.examples(support)
        # Every class weighs the same in all, however many examples it has.
        shots = labels.sum(0)
        weights = labels @ (shots.mean() / jnp.maximum(shots, 1))
        centre = weights @ vectors / weights.sum()  # stands in for an unpenalised bias
        return centre, self._kernel(vectors - centre, labels, weights)

    def _kernel(self, vectors: Array, labels: Array, weights: Array) -> Array:
        return regression(vectors, weights, self.penalty)[0] @ labels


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
        inverse = _inverse(x @ x.T, penalty) * root
        hat = vectors @ x.T @ inverse
        return x.T @ inverse, lambda targets: hat @ targets
    solver = _inverse(x.T @ x, penalty) @ x.T * root
    return solver, lambda targets: vectors @ (solver @ targets)


def _inverse(gram: Array, penalty: float) -> Array:
    identity = jnp.eye(len(gram))
    return linalg.solve(gram + penalty * identity, identity, assume_a="pos")
