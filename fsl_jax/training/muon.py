"""Muon (Jordan et al., 2024): momentum, then an orthogonal update for each convolution.

The momentum and the state are optax's. Its Newton-Schulz iteration takes the matrices one by one,
which would be half of an accelerator's step. Here those of equal width go together.
"""

import collections
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from fsl_jax.runtime import precision

QUINTIC = (3.4445, -4.7750, 2.0315)  # X <- (a + b A + c A^2) X, where A = X X^T
ITERATIONS = 5
UPDATE_RMS = 0.2  # about Adam's, so that one learning rate serves both (Liu et al., 2025)


def muon(rate: optax.Schedule, decay: float, dtype: Any) -> optax.GradientTransformation:
    """Muon for the convolutions' kernels, and Adam for the other parameters."""
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
    for_kernels = optax.chain(
        # Without iterations, it leaves each update with a norm of 1.
        optax.contrib.scale_by_muon(
            QUINTIC, 0, weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: axes, tree)
        ),
        optax.stateless(lambda updates, _: _orthogonalised(updates, dtype)),
        optax.add_decayed_weights(decay),
        optax.scale_by_learning_rate(rate),
    )
    return optax.partition(
        {"muon": for_kernels, "adam": optax.adamw(rate, weight_decay=0.0, nesterov=True)},
        lambda params: jax.tree.map(lambda x: "muon" if x.ndim == 4 else "adam", params),
    )


def _orthogonalised(updates: Any, dtype: Any) -> Any:
    """Each kernel is a matrix [I, O]. A wide one is transposed, unless a tall one shares its O."""
    kernels, structure = jax.tree.flatten(updates)
    matrices = [kernel.reshape(-1, kernel.shape[-1]) for kernel in kernels]
    widths = {matrix.shape[1] for matrix in matrices if len(matrix) >= matrix.shape[1]}
    turned = [matrix if matrix.shape[1] in widths else matrix.T for matrix in matrices]
    by_width = collections.defaultdict(list)
    for place, matrix in enumerate(turned):
        by_width[matrix.shape[1]].append(place)
    for places in by_width.values():
        results = lax.platform_dependent(
            [turned[place] for place in places],
            cpu=_on_gram_matrices,
            default=functools.partial(_stacked, dtype=dtype),
        )
        for place, result in zip(places, results, strict=True):
            update = result if result.shape == matrices[place].shape else result.T
            scale = UPDATE_RMS * math.sqrt(max(result.shape))
            kernels[place] = scale * update.reshape(kernels[place].shape)
    return jax.tree.unflatten(structure, kernels)


def _factor(gram: Array, dtype: Any) -> Array:
    """a + b A + c A^2, for matrices A [M, O, O]."""
    a, b, c = QUINTIC
    square = precision.einsum("mij,mjk->mik", gram, gram, dtype)
    return a * jnp.eye(gram.shape[-1]) + b * gram + c * square


def _stacked(matrices: list[Array], dtype: Any) -> list[Array]:
    """Each [I, O]. The fewest kernels: one stack, padded with rows of zeros, which stay zero."""
    rows = max(map(len, matrices))
    x = jnp.stack([jnp.pad(matrix, ((0, rows - len(matrix)), (0, 0))) for matrix in matrices])
    for _ in range(ITERATIONS):
        gram = precision.einsum("mij,mik->mjk", x, x, dtype)
        x = precision.einsum("mij,mjk->mik", x, _factor(gram, dtype), dtype)
    return [own[: len(matrix)] for own, matrix in zip(x, matrices, strict=True)]


def _on_gram_matrices(matrices: list[Array]) -> list[Array]:
    """Each [I, O]. The least arithmetic: iterate on [O, O], and apply the factors' product once."""

    def iterate(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        gram, product = state
        factor = _factor(gram, jnp.float32)
        return factor @ gram @ factor, product @ factor

    gram = jnp.stack([matrix.T @ matrix for matrix in matrices])
    first = _factor(gram, jnp.float32)
    gram, product = lax.fori_loop(2, ITERATIONS, iterate, (first @ gram @ first, first))
    product @= _factor(gram, jnp.float32)
    return [matrix @ own for matrix, own in zip(matrices, product, strict=True)]
