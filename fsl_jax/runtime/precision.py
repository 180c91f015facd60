"""The precision of every matrix product and convolution.

The rule: a product is as precise as its operands. Left alone, a TPU would round float32 operands to
bfloat16 and a GPU to TF32. So every program that fsl_jax compiles is traced under `exact`, a user's
heads, backbones and loss terms included. What should be fast rounds its operands to bfloat16
itself, which only the backbones' layers do.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax.runtime import devices

CPU_INFO = Path("/proc/cpuinfo")
BFLOAT16_INSTRUCTIONS = {"avx512_bf16", "amx_bf16"}
AMPERE = 8.0  # the compute capability from which NVIDIA's GPUs multiply bfloat16


def exact[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`function`, with its float32 products in float32 on every device."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


def of(dtype: Any) -> lax.Precision:
    """The `precision` argument of a product whose operands have this type."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


def einsum(subscripts: str, a: Array, b: Array, dtype: Any) -> Array:
    """The float32 product of two operands that are first rounded to `dtype`."""
    a, b = a.astype(dtype), b.astype(dtype)
    product = functools.partial(jnp.einsum, subscripts, precision=of(dtype))
    if dtype == jnp.float32:
        return product(a, b)
    # A CPU is fast only when asked for float32. An accelerator saves traffic with a narrow result.
    return lax.platform_dependent(
        a,
        b,
        cpu=functools.partial(product, preferred_element_type=jnp.float32),
        default=lambda a, b: product(a, b).astype(jnp.float32),
    )


def compute_dtype(precision: str) -> Any:
    """The type of a backbone's operands, for the option `precision`."""
    if precision == "auto":
        return jnp.bfloat16 if bfloat16_is_faster() else jnp.float32
    return jnp.dtype(precision).type


def bfloat16_is_faster() -> bool:
    if devices.on_cpu():
        return CPU_INFO.exists() and bool(BFLOAT16_INSTRUCTIONS & set(CPU_INFO.read_text().split()))
    # Only NVIDIA's capabilities are numbers. TPUs and AMD's accelerators all multiply bfloat16.
    capability = getattr(jax.local_devices()[0], "compute_capability", "")
    return not capability[:1].isdigit() or float(capability) >= AMPERE
