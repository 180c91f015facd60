"""The backbones' convolution, with a kernel gradient that suits a CPU."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import runtime

MOST_VALUES = 2**26  # in a larger layer the shifted copies below would take gigabytes


def conv(width: int, size: int, stride: int, dtype: jnp.dtype, name: str) -> nn.Conv:
    """A convolution for BatchNorm to follow. At stride 2 its padding is not JAX's `SAME`."""
    plain_3x3 = (size, stride) == (3, 1)
    return nn.Conv(
        width,
        (size, size),
        stride,
        padding=size // 2,
        use_bias=False,
        dtype=dtype,
        kernel_init=nn.initializers.variance_scaling(2.0, "fan_out", "normal"),
        conv_general_dilated=_for_flax if plain_3x3 and runtime.on_cpu() else None,
        name=name,
    )


def _for_flax(x: Array, kernel: Array, *geometry: Any, **options: Any) -> Array:
    return conv3x3(x, kernel)


def _convolve(x: Array, kernel: Array) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)


def _forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return _convolve(x, kernel), (x, kernel)


def _backward(inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    """All nine taps' gradients from one matrix product. XLA's own is up to five times slower."""
    x, kernel = inputs
    if gradient.size > MOST_VALUES:
        return jax.vjp(_convolve, x, kernel)[1](gradient)
    across = _shifts(x, 2)
    if x.shape[-1] < 8:  # an image: nine copies of it are smaller than three of the gradient
        taps = jnp.einsum("bhwi,bhwo->io", _shifts(across, 1), gradient).reshape(kernel.shape)
    else:
        taps = jnp.einsum("bhwi,bhwo->io", across, _shifts(gradient, 1))
        taps = jnp.moveaxis(taps.reshape(3, x.shape[-1], 3, -1), 2, 0)[::-1]
    return _convolve(gradient, kernel[::-1, ::-1].swapaxes(2, 3)), taps


def _shifts(x: Array, axis: int) -> Array:
    """Each pixel's previous neighbour along `axis`, itself, and the next: [B, H, W, 3C]."""
    padded = jnp.pad(x, [(1, 1) if other == axis else (0, 0) for other in range(4)])
    views = [lax.slice_in_dim(padded, i, i + x.shape[axis], axis=axis) for i in range(3)]
    return jnp.concatenate(views, -1)


conv3x3 = jax.custom_vjp(_convolve)
conv3x3.defvjp(_forward, _backward)
