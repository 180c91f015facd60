"""Norms, cosines and distances along the last axis."""

import jax.numpy as jnp
from jax import Array, lax


def inverse_norm(squared_norm: Array) -> Array:
    """1 / norm, with a finite value and gradient at zero."""
    return lax.rsqrt(jnp.maximum(squared_norm, 1e-12))


def normalize(x: Array) -> Array:
    """Unit vectors along the last axis."""
    return x * inverse_norm(jnp.sum(x * x, -1, keepdims=True))


def cosine(a: Array, b: Array) -> Array:
    """[I, C], [J, C] -> [I, J]."""
    return normalize(a) @ normalize(b).T


def paired_cosine(a: Array, b: Array) -> Array:
    """[..., C], [..., C] -> [...]."""
    return jnp.sum(a * b, -1) * inverse_norm(jnp.sum(a * a, -1)) * inverse_norm(jnp.sum(b * b, -1))


def squared_distance(a: Array, b: Array) -> Array:
    """[I, C], [J, C] -> [I, J], without the [I, J, C] differences."""
    return jnp.sum(a * a, -1)[:, None] - 2 * a @ b.T + jnp.sum(b * b, -1)
