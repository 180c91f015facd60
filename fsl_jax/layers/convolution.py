"""The backbones' convolution."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax.layers import cpu_convolution
from fsl_jax.runtime import precision


class Conv(nn.Module):
    """A convolution without bias, for BatchNorm to follow: [B, H, W, C] -> float32.

    Each side is padded by `size // 2`, as in PyTorch. At stride 2 that is not JAX's `SAME`.

    Attributes:
        dtype: What the operands are rounded to.
    """

    width: int
    size: int = 3
    stride: int = 1
    dtype: Any = jnp.float32
    kernel_init: Any = nn.initializers.variance_scaling(2.0, "fan_out", "normal")

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.width)
        kernel = self.param("kernel", self.kernel_init, shape)
        x, kernel = x.astype(self.dtype), kernel.astype(self.dtype)
        if self.size == 1:
            strided = x[:, :: self.stride, :: self.stride]
            return precision.einsum("bhwi,io->bhwo", strided, kernel[0, 0], self.dtype)
        by_xla = functools.partial(cpu_convolution.by_xla, stride=self.stride)
        if (self.size, self.stride) != (3, 1):
            return by_xla(x, kernel)
        return lax.platform_dependent(x, kernel, cpu=cpu_convolution.conv3x3, default=by_xla)
