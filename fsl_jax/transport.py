"""Optimal transport with an entropy term."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def sinkhorn(logits: Array, supply: Array, demand: Array, steps: int) -> tuple[Array, Array]:
    """Scale exp(logits) [I, J, ...] to rows that sum to `supply` and columns to `demand`.

    Returns that plan, whose rows are exact, and the log of each column's factor [J, ...]. Adding it
    to the logits of a similar problem starts that one near its solution.
    """
    # The floor keeps a column that no row wants from underflowing to a division by zero.
    kernel = jnp.maximum(jax.nn.softmax(logits, 1), 1e-30)

    def rows(column_factors: Array) -> Array:
        return (supply / jnp.sum(kernel * column_factors, 1))[:, None]

    def step(_: Array, column_factors: Array) -> Array:
        return demand / jnp.sum(kernel * rows(column_factors), 0)

    factors = lax.fori_loop(0, steps, step, jnp.ones(logits.shape[1:]))
    return kernel * factors * rows(factors), jnp.log(factors)
