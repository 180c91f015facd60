"""The backbones' linear layer."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fsl_jax.runtime import precision


class Dense(nn.Module):
    """Flax's Dense with a float32 result, without which a CPU gains nothing from bfloat16."""

    width: int
    dtype: Any = jnp.float32  # what the operands are rounded to

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        return precision.einsum("...i,io->...o", x, kernel, self.dtype) + bias
