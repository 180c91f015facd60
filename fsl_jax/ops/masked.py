"""Arithmetic on a support that leaves its padding out."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from fsl_jax.types import Support

VERY_NEGATIVE = -1e30  # finite, so that a row that is all padding gives no NaN


def masked_softmax(logits: Array, mask: Array, axis: int = -1) -> Array:
    return jax.nn.softmax(jnp.where(mask, logits, VERY_NEGATIVE), axis)


def masked_mean(tokens: Array, mask: Array, axis: int | tuple[int, ...]) -> Array:
    """The mean of tokens [..., C] where mask [...] holds, and zero where it never does."""
    chex.assert_shape(mask, tokens.shape[:-1])
    mask = mask[..., None]
    return jnp.where(mask, tokens, 0).sum(axis) / jnp.maximum(mask.sum(axis), 1)


def prototypes(support: Support) -> Array:
    """Each class's mean token: [N, C]."""
    return masked_mean(support.tokens, support.mask, (1, 2))


def class_maps(support: Support) -> Array:
    """Each class's mean map: [N, P, C]."""
    return masked_mean(support.tokens, support.mask, 1)


def examples(support: Support) -> tuple[Array, Array, Array]:
    """The support as a table: vectors [NS, C], one-hot labels [NS, N] and a mask [NS].

    Padding has zero vectors and zero labels.
    """
    ways, slots = support.mask.shape[:2]
    vectors = masked_mean(support.tokens, support.mask, 2).reshape(ways * slots, -1)
    mask = support.mask.any(-1).reshape(-1)
    return vectors, jnp.repeat(jnp.eye(ways), slots, 0) * mask[:, None], mask
