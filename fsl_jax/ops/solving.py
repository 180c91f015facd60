"""The inner problems of heads that fit something to the support."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import linalg


def ridge_inverse(gram: Array, penalty: Array | float) -> Array:
    """(gram + penalty I)^-1 of Gram matrices [..., M, M], each with its `penalty` [...]."""
    identity = jnp.broadcast_to(jnp.eye(gram.shape[-1]), gram.shape)
    shifted = gram + jnp.asarray(penalty)[..., None, None] * identity
    root = linalg.solve_triangular(jnp.linalg.cholesky(shifted), identity, lower=True)
    return root.mT @ root


def descend[T](
    loss: Callable[[T], Array],
    start: T,
    steps: int,
    rate: Any,
    first_order: bool = False,
    unroll: bool = False,
) -> T:
    """Gradient descent on a pytree, which can itself be differentiated.

    With `first_order`, the steps count as constants in that derivative.
    """

    def step(point: T, _: None) -> tuple[T, None]:
        gradient = jax.grad(loss)(point)
        gradient = lax.stop_gradient(gradient) if first_order else gradient
        return jax.tree.map(lambda x, slope: x - rate * slope, point, gradient), None

    return lax.scan(step, start, length=steps, unroll=unroll)[0]
