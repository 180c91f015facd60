"""Alpha-TIM (Veilleux et al., 2021): TIM with entropies that tolerate unequal classes."""

import jax.numpy as jnp
from jax import Array

from fsl_jax import ops
from fsl_jax.options import option
from fsl_jax.transductive.tim import TIM
from fsl_jax.types import Support


class AlphaTIM(TIM):
    steps: int = option(100, 1, 100_000)
    learning_rate: float = option(0.001)
    scale: float = option(15.0)
    support_weight: float = option(1.0)
    conditional_weight: float = option(1.0)
    alpha: float = option(2.0, 1.01, 100)  # at 1 shot
    alpha_from_5_shots: float = option(7.0, 1.01, 100)  # between the two it is interpolated

    def logits(self, prototypes: Array, vectors: Array) -> Array:
        return -self.scale / 2 * ops.squared_distance(prototypes, vectors)

    def entropy(self, log_p: Array, support: Support, tilt: Array | float = 0.0) -> Array:
        """Tsallis' entropy, which is Shannon's as alpha nears 1."""
        shots = support.mask.sum() / support.present.sum()
        alpha = jnp.interp(
            shots, jnp.array([1, 5]), jnp.array([self.alpha, self.alpha_from_5_shots])
        )
        return (1 - jnp.exp(alpha * log_p + (1 - alpha) * tilt).sum(0)) / (alpha - 1)
