"""Batch normalisation over a whole step, however that is divided over devices and episodes."""

import math
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax.layers.pooling import max_pool
from fsl_jax.types import Training


class BatchNorm(nn.Module):
    """PyTorch's BatchNorm, with statistics over `training.axes` that leave padding out.

    Flax's averages the devices' means, which is wrong when their shares are unequal.

    Attributes:
        dtype: Of the result; by default the input's. The statistics are always float32.
        pool: Follow with a 2 x 2 max-pool. That is faster than pooling afterwards.
    """

    momentum: float = 0.9
    epsilon: float = 1e-5
    dtype: Any = None
    pool: bool = False

    @nn.compact
    def __call__(self, x: Array, training: Training | None) -> Array:
        channels, dtype = x.shape[-1], self.dtype or x.dtype
        scale = self.param("scale", nn.initializers.ones, (channels,))
        bias = self.param("bias", nn.initializers.zeros, (channels,))
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, channels)
        running_var = self.variable("batch_stats", "var", jnp.ones, channels)
        mean, var = running_mean.value, running_var.value
        if training is not None and not self.is_initializing():
            mean, var, count = _moments(x.astype(jnp.float32), training)
            unbiased = var * count / jnp.maximum(count - 1, 1)
            running_mean.value += (1 - self.momentum) * (mean - running_mean.value)
            running_var.value += (1 - self.momentum) * (unbiased - running_var.value)
        gain = scale * lax.rsqrt(var + self.epsilon)
        if self.pool:
            # Normalising keeps a channel's order, or reverses it where the gain is negative. So
            # the pool can come first, and leave a quarter of the values to normalise.
            sign = jnp.where(scale < 0, -1, 1).astype(x.dtype)
            x = sign * max_pool(sign * x)
        return (x * gain + (bias - mean * gain)).astype(dtype)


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
