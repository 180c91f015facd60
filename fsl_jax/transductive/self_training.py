"""Transductive self-training (Hou et al., 2019, Eq. 8), around any head."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.types import Prepared, Scores, Support

ROUNDS = (35 / 75, 70 / 75)  # the share of the queries that each round adds


def self_train(
    score: Callable[[Support, Prepared], Scores], support: Support, query: Prepared
) -> Scores:
    """Add the most confident queries to the original support, under their predicted labels."""
    (ways, _, positions), queries = support.mask.shape, len(jax.tree.leaves(query)[0])

    def with_slots(own: Array, query: Array) -> Array:
        """Every class gets a slot for every query. The mask says which are in use."""
        return jnp.concatenate([own, jnp.broadcast_to(query, (ways, *query.shape))], 1)

    tokens = jax.tree.map(with_slots, support.tokens, query)
    scores = score(support, query)
    for share in ROUNDS:
        confidence, label = ops.top1(scores.logits)
        _, chosen = lax.top_k(confidence, round(share * queries))
        joins = jnp.zeros((ways, queries, positions), bool).at[label[chosen], chosen].set(True)
        scores = score(Support(tokens, jnp.concatenate([support.mask, joins], 1)), query)
    return scores
