"""A 3 x 3 convolution and its gradients as matrix products, which suit a CPU.

XLA's CPU convolution gains nothing from bfloat16, does not know Winograd's algorithm, and has a
kernel gradient up to five times slower than one product. Two primitives take its place: the
convolution, and the kernel's gradient. Each is bilinear, and their derivatives are each other, so
`jax.jvp`, `jax.vmap` and gradients of gradients all work, as they would not with `jax.custom_vjp`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from fsl_jax.layers import winograd
from fsl_jax.runtime import precision

CHUNK_VALUES = 2**21  # of a layer's input or result, at once
# Below any of these, Winograd's transforms take longer to run or to compile than they save.
LEAST_CHANNELS, LEAST_PIXELS, LEAST_PRODUCTS = 32, 128, 10**8
FEW_CHANNELS = 8  # an image: nine copies of it are smaller than three of the result


def by_xla(x: Array, kernel: Array, stride: int = 1) -> Array:
    """x [B, H, W, I], kernel [K, K, I, O] -> float32 [B, H / stride, W / stride, O]."""
    return lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        [(len(kernel) // 2,) * 2] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=precision.of(x.dtype),
    ).astype(jnp.float32)


def conv3x3(x: Array, kernel: Array) -> Array:
    """As `by_xla`, for a 3 x 3 kernel at stride 1."""
    return _CONVOLUTION.bind(x, kernel)


def _convolve(x: Array, kernel: Array) -> Array:
    convolve = functools.partial(_by_shifts, kernel=kernel)
    if m := _winograd_tile(x, kernel.shape[-1]):
        transformed = winograd.transformed_kernel(kernel, m)
        convolve = functools.partial(winograd.convolve, transformed=transformed, m=m)
    elif x.dtype == jnp.float32:
        return by_xla(x, kernel)
    if (size := _chunk_size(x, kernel.shape[-1])) == len(x):
        return convolve(x)

    def add_chunk(number: Array, y: Array) -> Array:
        # The last chunk overlaps the one before it, as these two operations clip their start.
        chunk = convolve(lax.dynamic_slice_in_dim(x, number * size, size))
        return lax.dynamic_update_slice_in_dim(y, chunk, number * size, 0)

    empty = lax.empty((*x.shape[:3], kernel.shape[-1]), jnp.float32)
    return lax.fori_loop(0, math.ceil(len(x) / size), add_chunk, empty)


def _kernel_gradient(x: Array, gradient: Array) -> Array:
    """x [B, H, W, I] and the result's gradient [B, H, W, O] -> [3, 3, I, O]."""
    m, size = _winograd_tile(x, gradient.shape[-1]), _chunk_size(x, gradient.shape[-1])
    of_chunk = functools.partial(winograd.transformed_gradient, m=m) if m else _gradient_by_shifts

    def add_chunk(number: Array, total: Array) -> Array:
        own, theirs = (
            lax.dynamic_slice_in_dim(each, number * size, size) for each in (x, gradient)
        )
        is_new = jnp.minimum(number * size, len(x) - size) + jnp.arange(size) >= number * size
        return total + of_chunk(jnp.where(is_new[:, None, None, None], own, 0), theirs)

    if size == len(x):
        total = of_chunk(x, gradient)
    else:
        nothing = jnp.zeros(jax.eval_shape(of_chunk, x, gradient).shape)
        total = lax.fori_loop(0, math.ceil(len(x) / size), add_chunk, nothing)
    return winograd.kernel_gradient(total, m) if m else total


def _winograd_tile(x: Array, outputs: int) -> int:
    """The side of Winograd's tiles, or 0 in a small layer. bfloat16 is too coarse for them."""
    pixels, inputs = math.prod(x.shape[:3]), x.shape[3]
    large = min(inputs, outputs) >= LEAST_CHANNELS and pixels >= LEAST_PIXELS
    large &= 9 * pixels * inputs * outputs >= LEAST_PRODUCTS
    return winograd.best_tile(*x.shape[1:3]) if large and x.dtype == jnp.float32 else 0


def _chunk_size(x: Array, outputs: int) -> int:
    """The images to take at once. The copies of all of them would take gigabytes."""
    _, height, width, inputs = x.shape
    channels = 3 * inputs if inputs < FEW_CHANNELS else max(inputs, outputs)
    most = max(CHUNK_VALUES // (height * width * channels), 1)
    return math.ceil(len(x) / math.ceil(len(x) / most))


def _by_shifts(x: Array, kernel: Array) -> Array:
    """The convolution as one product of the kernel with shifted copies of `x`."""
    height, (inputs, outputs) = x.shape[1], kernel.shape[2:]
    if inputs < FEW_CHANNELS:
        return _matmul(_shifts(_shifts(x, 2), 1), kernel.reshape(-1, outputs))
    # One product gives what each of the kernel's rows makes of every row of the image.
    rows = _matmul(_shifts(x, 2), jnp.moveaxis(kernel, 0, 2).reshape(3 * inputs, -1))
    rows = jnp.pad(rows, ((0, 0), (1, 1), (0, 0), (0, 0)))
    above, level, below = (
        rows[:, i : i + height, :, i * outputs : (i + 1) * outputs] for i in range(3)
    )
    return above + level + below


def _gradient_by_shifts(x: Array, gradient: Array) -> Array:
    """The kernel's gradient as one product of shifted copies."""
    inputs, outputs = x.shape[-1], gradient.shape[-1]
    few = inputs < FEW_CHANNELS
    if x.dtype == jnp.float32:
        across = _shifts(x, 2)
        across = lax.collapse(_shifts(across, 1) if few else across, 0, 3).T
    else:
        # XLA would run a transposed product in float32. So transpose first, behind a barrier.
        across = _shifts(jnp.moveaxis(x, -1, 0), 3, into=0)
        across = _shifts(across, 2, into=0) if few else across
        across = lax.optimization_barrier(lax.collapse(across, 1))
    taps = _matmul(across, lax.collapse(gradient if few else _shifts(gradient, 1), 0, 3))
    if few:
        return taps.reshape(3, 3, inputs, outputs)
    return jnp.moveaxis(taps.reshape(3, inputs, 3, outputs), 2, 0)[::-1]


def _shifts(x: Array, axis: int, into: int = -1) -> Array:
    """Each pixel's previous neighbour along `axis`, itself, and the next, joined along `into`."""
    # As integers, since XLA would widen bfloat16 to float32 just to copy it.
    bits = x.view(jnp.uint16) if x.dtype == jnp.bfloat16 else x
    padded = jnp.pad(bits, [(1, 1) if other == axis else (0, 0) for other in range(4)])
    views = [lax.slice_in_dim(padded, i, i + x.shape[axis], axis=axis) for i in range(3)]
    return jnp.concatenate(views, into).view(x.dtype)


def _matmul(a: Array, b: Array) -> Array:
    return precision.einsum("...i,io->...o", a, b, a.dtype)


def _reversed(kernel: Array) -> Array:
    """The kernel that takes a result's gradient back to the input."""
    return kernel[::-1, ::-1].swapaxes(2, 3)


def _bilinear(
    function: Callable[[Array, Array], Array],
    shape: Callable[[Any, Any], tuple[int, ...]],
    to_first: Callable[[Array, Array], Array],
    to_second: Callable[[Array, Array], Array],
) -> Primitive:
    """`function` as a primitive with a float32 result.

    `to_first` and `to_second` take the result's gradient and the other operand, and give the
    gradient of the first and of the second operand.
    """

    def in_dtype(rule: Callable[[Array, Array], Array], gradient: Array, other: Array) -> Array:
        return rule(gradient.astype(other.dtype), other).astype(other.dtype)

    def batched(operands: tuple[Array, Array], axes: Any) -> tuple[Array, int]:
        """One at a time: a batch of kernels would make a grouped convolution, which is slow."""
        size = next(
            x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None
        )
        each = [
            batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes, strict=True)
        ]
        return lax.map(lambda pair: primitive.bind(*pair), each), 0

    primitive = Primitive(function.__name__)
    primitive.def_impl(jax.jit(function))
    primitive.def_abstract_eval(lambda a, b: jax.core.ShapedArray(shape(a, b), jnp.float32))
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    batching.primitive_batchers[primitive] = batched
    ad.defbilinear(
        primitive,
        lambda gradient, a, b: in_dtype(to_first, gradient, b),
        lambda gradient, a, b: in_dtype(to_second, gradient, a),
    )
    return primitive


_CONVOLUTION: Primitive = _bilinear(
    _convolve,
    lambda x, kernel: (*x.shape[:3], kernel.shape[3]),
    lambda gradient, kernel: _CONVOLUTION.bind(gradient, _reversed(kernel)),
    lambda gradient, x: _KERNEL_GRADIENT.bind(x, gradient),
)
_KERNEL_GRADIENT: Primitive = _bilinear(
    _kernel_gradient,
    lambda x, gradient: (3, 3, x.shape[3], gradient.shape[3]),
    lambda kernel, gradient: _CONVOLUTION.bind(gradient, _reversed(kernel)),
    lambda kernel, x: _CONVOLUTION.bind(x, kernel),
)
