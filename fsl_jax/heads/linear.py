"""The linear classifier that ANIL and the learners fit to a support."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Linear(NamedTuple):
    weights: Array  # [N, C]
    bias: Array  # [N]

    @classmethod
    def zeros(cls, ways: int, channels: int) -> Linear:
        """The only start that suits any number of classes, in any order."""
        return cls(jnp.zeros((ways, channels)), jnp.zeros(ways))

    @classmethod
    def nearest(cls, prototypes: Array, scale: Array | float) -> Linear:
        """Minus the scaled squared distances, but for a term that no class changes."""
        return cls(2 * scale * prototypes, -scale * jnp.sum(prototypes * prototypes, -1))

    def __call__(self, vectors: Array) -> Array:
        """[B, C] -> logits [B, N]."""
        return vectors @ self.weights.T + self.bias
