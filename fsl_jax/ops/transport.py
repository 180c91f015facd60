"""Optimal transport with an entropy term."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def sinkhorn(logits: Array, supply: Array, demand: Array, steps: int) -> tuple[Array, Array]:
    """Scale exp(logits) [J, I] to the sums `supply` [I] and `demand` [J].

    Returns that plan, whose supplies are exact, and the log of each demand's factor [J].
    Adding it to the logits of a similar problem starts that one near its solution.
    """
    # The floor keeps a demand that nothing wants to supply from a division by zero.
    kernel = jnp.maximum(jax.nn.softmax(logits, 0), 1e-30)

    def step(_: Array, factors: Array) -> Array:
        return demand / (kernel @ (supply / (factors @ kernel)))

    factors = lax.fori_loop(0, steps, step, jnp.ones_like(demand))
    return factors[:, None] * kernel * (supply / (factors @ kernel)), jnp.log(factors)
