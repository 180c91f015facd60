"""Examples and queries -> logits, with no class favoured for having more examples.

Most heads lean towards a class with more: it has a cleaner prototype, or more patches to match.
So each round gives the head as many examples of every class as the smallest class has. The rounds
take a larger class's examples in turn, and their logits are averaged.
"""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from fsl_jax import inference
from fsl_jax.classifier.examples import padded
from fsl_jax.errors import UserError
from fsl_jax.heads import Head
from fsl_jax.inference import Bound
from fsl_jax.types import Scores, Support, Variables

MOST_ROUNDS = 32  # by then the average has settled
MOST_QUERIES_PER_CALL = 64
BYTES_PER_CALL = 2**25
MOST_TRANSDUCTIVE_BYTES = 2e9


def rounds(members: Sequence[np.ndarray], shots: int | None = None) -> np.ndarray:
    """Each class's rows -> the rows of each round's support: [rounds, N, shots]."""
    shots = shots or min(map(len, members))
    count = min(math.ceil(max(map(len, members)) / shots), MOST_ROUNDS)
    slots = np.arange(count * shots).reshape(count, shots)
    return np.stack([rows.take(slots, mode="wrap") for rows in members], 1).astype(np.int32)


def queries_per_call(table: Array, rows: np.ndarray) -> int:
    per_query = inference.pairwise_bytes((*rows.shape[1:], table.shape[1]))
    return int(np.clip(BYTES_PER_CALL // per_query, 1, MOST_QUERIES_PER_CALL))


def score(
    head: Bound, table: Array, rows: np.ndarray, query: np.ndarray, self_training: bool = False
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Tokens [Q, P, C] -> logits [Q, N], and the attention of the first round."""
    together = self_training or head.module.transductive
    size = len(query) if together else queries_per_call(table, rows)
    parts = []
    for start in range(0, len(query), size):
        chunk = padded(query[start : start + size], size)
        each = [_round(*head, table, own, chunk, self_training) for own in rows]
        parts.append((np.mean([s.logits for s in each], 0), jax.device_get(each[0].extras)))
    return jax.tree.map(lambda *chunks: np.concatenate(chunks)[: len(query)], *parts)


def check_transduction(table: Array, ways: int, queries: int, self_training: bool) -> None:
    """The queries are held together, and self-training gives each a slot in every class."""
    _, positions, channels = table.shape
    floats = ways * max(positions * channels, positions**2, ways) if self_training else ways
    most = int(MOST_TRANSDUCTIVE_BYTES / 4 / (floats + positions * channels))
    if queries > most:
        raise UserError(
            f"With {ways:,} classes, transduction takes up to {most:,} photos at once, not "
            f"{queries:,}. Classify them in parts, or without transduction."
        )


@functools.partial(jax.jit, static_argnums=(0, 5))
def _round(
    head: Head, variables: Variables, table: Array, rows: Array, query: Array, self_training: bool
) -> Scores:
    support = Support.full(table[rows])
    support, query = head.bind(variables).prepare_episode(support, query)
    logits, extras = inference.score(Bound(head, variables), support, query, self_training)
    return Scores(logits, {k: v for k, v in extras.items() if k in ("kept", "query_attention")})
