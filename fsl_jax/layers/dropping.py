"""DropBlock and dropout, with a random key for each image."""

import math

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array


def drop_block(x: Array, keys: Array, rate: Array | float, size: int) -> Array:
    """DropBlock (Ghiasi et al., 2018) on [B, H, W, C], a key per image. Size 1 is dropout."""
    chex.assert_equal_shape_prefix([x, keys], 1)
    _, height, width, channels = x.shape
    size = min(size, height, width)
    corners = (height - size + 1, width - size + 1)
    chance = rate * height * width / (size**2 * math.prod(corners))
    seeds = jax.vmap(lambda key: jax.random.bernoulli(key, chance, (*corners, channels)))(keys)
    reach = ((size - 1, size - 1),) * 2
    keep = 1 - nn.max_pool(seeds.astype(jnp.float32), (size, size), padding=reach)
    kept = jnp.maximum(keep.mean((1, 2, 3), keepdims=True), 1e-3)
    return (x * keep / kept).astype(x.dtype)
