"""Layers that give the same result however a step is divided over devices and episodes."""

import math

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import runtime
from fsl_jax.types import Training


class BatchNorm(nn.Module):
    """PyTorch's BatchNorm, with statistics over `training.axes` that leave padding out.

    Flax's averages the devices' means, which is wrong when their shares are unequal.
    """

    momentum: float = 0.9
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Array, training: Training | None) -> Array:
        channels = x.shape[-1]
        scale = self.param("scale", nn.initializers.ones, (channels,))
        bias = self.param("bias", nn.initializers.zeros, (channels,))
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, channels)
        running_var = self.variable("batch_stats", "var", jnp.ones, channels)
        mean, var = running_mean.value, running_var.value
        if training is not None:
            mean, var, count = _moments(x.astype(jnp.float32), training)
            unbiased = var * count / jnp.maximum(count - 1, 1)
            running_mean.value += (1 - self.momentum) * (mean - running_mean.value)
            running_var.value += (1 - self.momentum) * (unbiased - running_var.value)
        gain = scale * lax.rsqrt(var + self.epsilon)
        return (x * gain + (bias - mean * gain)).astype(x.dtype)


def _moments(x: Array, training: Training) -> tuple[Array, Array, Array]:
    """Each channel's mean and variance, and the number of values behind them."""
    axes = tuple(range(x.ndim - 1))
    count = jnp.float32(math.prod(x.shape[:-1]))
    if (real := training.real) is not None:
        x = jnp.where(jnp.expand_dims(real, range(real.ndim, x.ndim)), x, 0)
        count *= real.mean()
    total, squares, count = lax.psum((x.sum(axes), (x * x).sum(axes), count), training.axes)
    mean = total / count
    return mean, jnp.maximum(squares / count - mean * mean, 0), count


def max_pool(x: Array) -> Array:
    """2 x 2 max-pooling. As a reshape, its gradient is much faster than `nn.max_pool`'s."""
    batch, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    x = x.reshape(batch, height // 2, 2, width // 2, 2, channels)
    if runtime.on_cpu():
        return x.max((2, 4))
    # The gradient of `max` looks for values equal to the maximum. An accelerator may recompute
    # them at a higher precision than bfloat16, find none, and divide by zero.
    for axis in (2, 3):
        first, second = jnp.unstack(x, axis=axis)
        x = jnp.where(first >= second, first, second)
    return x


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
