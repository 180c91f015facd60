"""Array operations that the heads share."""

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax.types import Support

VERY_NEGATIVE = -1e30  # finite, so that a row that is all padding gives no NaN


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


def top1(x: Array) -> tuple[Array, Array]:
    """The largest value along the last axis, and its first index."""
    value, index = lax.top_k(x, 1)
    return value[..., 0], index[..., 0]


def _nearest_columns(similarity: Array) -> tuple[Array, Array]:
    """`top1` for long rows, where two plain reductions beat both top-k and argmax."""
    best, columns = similarity.max(-1), similarity.shape[-1]
    places = jnp.where(similarity == best[:, None], jnp.arange(columns, dtype=float), columns - 1)
    return best, places.min(-1).astype(int)


def mutual_neighbours(similarity: Array) -> tuple[Array, Array]:
    """For each row of [I, J]: its nearest column, and whether that column's nearest row is it."""
    _, nearest_column = _nearest_columns(similarity)
    # Only the chosen columns matter, so gather those: [I, I] in place of [J, I].
    _, nearest_row = top1(similarity[:, nearest_column].T)
    return nearest_column, nearest_row == jnp.arange(len(similarity))


def best_claims(similarity: Array) -> tuple[Array, Array]:
    """As `mutual_neighbours`, but a row competes only with the rows that chose the same column."""
    claim, nearest_column = _nearest_columns(similarity)
    rivals = nearest_column[:, None] == nearest_column
    _, winner = top1(jnp.where(rivals, claim, -jnp.inf))
    return nearest_column, winner == jnp.arange(len(similarity))
