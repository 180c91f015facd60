"""Mutual nearest neighbours, by gather and top-k."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def top1(x: Array) -> tuple[Array, Array]:
    """The largest value along the last axis, and its first index."""
    value, index = lax.top_k(x, 1)
    return value[..., 0], index[..., 0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def largest(x: Array, axis: int) -> Array:
    """`x.max(axis)`, with a gradient that goes by the winner's index.

    JAX's own looks for values equal to the maximum. Where XLA recomputes them with other rounding,
    it finds none, and the gradient is NaN.
    """
    return x.max(axis)


@largest.defjvp
def _follow_the_winner(axis: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    won = lax.broadcasted_iota(int, x.shape, axis % x.ndim) == x.argmax(axis, keepdims=True)
    return largest(x, axis), jnp.where(won, tangent, 0).sum(axis)


def _nearest_columns(similarity: Array) -> tuple[Array, Array]:
    """`top1` for long rows, where two plain reductions beat both top-k and argmax."""
    best, columns = similarity.max(-1), similarity.shape[-1]
    places = jnp.where(similarity == best[:, None], jnp.arange(columns, dtype=float), columns - 1)
    return best, places.min(-1).astype(int)


def mutual_neighbours(similarity: Array) -> tuple[Array, Array]:
    """For each row of [I, J]: its nearest column, and whether that column's nearest row is it."""
    _, nearest_column = _nearest_columns(similarity)
    # Only the chosen columns matter, so gather those: [I, I] in place of [J, I].
    _, nearest_row = top1(similarity[:, nearest_column].T)
    return nearest_column, nearest_row == jnp.arange(len(similarity))


def best_claims(similarity: Array) -> tuple[Array, Array]:
    """As `mutual_neighbours`, but a row competes only with the rows that chose the same column."""
    claim, nearest_column = _nearest_columns(similarity)
    rivals = nearest_column[:, None] == nearest_column
    _, winner = top1(jnp.where(rivals, claim, -jnp.inf))
    return nearest_column, winner == jnp.arange(len(similarity))
