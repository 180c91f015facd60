"""Transductive self-training (Hou et al., 2019, Eq. 8), around any head."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.types import Scores, Support

ROUNDS = (35 / 75, 70 / 75)  # the share of the queries that each round adds


def self_train(score: Callable[[Support, Array], Scores], support: Support, query: Array) -> Scores:
    """Add the most confident queries to the original support, under their predicted labels."""
    ways, queries = len(support.tokens), len(query)
    # Every class gets a slot for every query; the mask says which are in use.
    slots = jnp.broadcast_to(query, (ways, *query.shape))
    tokens = jnp.concatenate([support.tokens, slots], 1)
    scores = score(support, query)
    for share in ROUNDS:
        confidence, label = ops.top1(scores.logits)
        _, chosen = lax.top_k(confidence, round(share * queries))
        joins = jnp.zeros(slots.shape[:3], bool).at[label[chosen], chosen].set(True)
        scores = score(Support(tokens, jnp.concatenate([support.mask, joins], 1)), query)
    return scores
