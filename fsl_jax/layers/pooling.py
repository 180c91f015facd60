"""Max-pooling whose gradient is fast, and safe in bfloat16."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def max_pool(x: Array) -> Array:
    """2 x 2 max-pooling: [B, H, W, C] -> [B, H // 2, W // 2, C]."""
    batch, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    return _window_max(x.reshape(batch, height // 2, 2, width // 2, 2, channels))


def _corners(windows: Array) -> list[Array]:
    return [windows[:, :, row, :, column] for row in (0, 1) for column in (0, 1)]


@jax.custom_jvp
def _window_max(windows: Array) -> Array:
    """Of slices, since XLA fuses those with what follows, and a reduction it does not."""
    a, b, c, d = _corners(windows)
    return jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))


@_window_max.defjvp
def _follow_the_winner(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Note which corner of each window won, in a byte.

    JAX's own rule looks for values equal to the maximum. XLA may recompute those at a higher
    precision than bfloat16, find none, and divide by zero.
    """
    a, b, c, d = _corners(primals[0])
    top, bottom = jnp.maximum(a, b), jnp.maximum(c, d)
    winner = jnp.where(top >= bottom, jnp.where(a >= b, 0, 1), jnp.where(c >= d, 2, 3))
    corners = jnp.arange(4, dtype=jnp.int8).reshape(2, 1, 2, 1)
    won = winner.astype(jnp.int8)[:, :, None, :, None] == corners
    return jnp.maximum(top, bottom), lax.reduce_sum(jnp.where(won, tangents[0], 0), (2, 4))
