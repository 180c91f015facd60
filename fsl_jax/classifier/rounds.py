"""Any head's logits from examples and queries, with no class favoured for having more examples.

Most heads lean towards a class with more: it has a cleaner prototype, or more patches to match.
So each round gives the head as many examples of every class as the smallest class has. The rounds
take a larger class's examples in turn, and their logits are averaged.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from fsl_jax.classifier.embedding import padded
from fsl_jax.evaluation import inference
from fsl_jax.heads.base import Head, State, prepared
from fsl_jax.runtime import precision
from fsl_jax.types import Bound, Scores, Support, Variables

ROUNDS_TO_SETTLE = 32  # by then the average hardly moves, which is enough for an estimate
MOST_TOKENS = 2**16  # in all rounds together, unless that leaves fewer rounds than those
MOST_QUERIES_PER_CALL = 64
BYTES_PER_CALL = 2**25
MOST_FITTED_BYTES = 2**30

Chunk = tuple[np.ndarray, dict[str, np.ndarray]]


def rounds(
    members: Sequence[np.ndarray], positions: int = 1, shots: int | None = None
) -> np.ndarray:
    """Each class's rows -> the rows of each round's support: [rounds, N, shots]."""
    shots = shots or min(map(len, members))
    most = max(MOST_TOKENS // (len(members) * shots * positions), ROUNDS_TO_SETTLE)
    count = min(math.ceil(max(map(len, members)) / shots), most)
    slots = np.arange(count * shots).reshape(count, shots)
    return np.stack([rows.take(slots, mode="wrap") for rows in members], 1).astype(np.int32)


class Scorer:
    """A head, and the `rows` of a table of tokens [M, P, C] that make each round's support.

    What the head fits to a round is kept for the later queries, as far as memory allows.
    """

    def __init__(self, head: Bound, table: Array, rows: np.ndarray) -> None:
        self.head, self.table, self.rows = head, table, rows
        self._fitted: list[Any] = []

    @property
    def queries_per_call(self) -> int:
        (_, ways, shots), (_, positions, channels) = self.rows.shape, self.table.shape
        per_query = inference.pairwise_bytes((ways, shots, positions))
        if positions > 1:  # such a head also pools each class anew for each query
            per_query += 16 * ways * channels
        return int(np.clip(BYTES_PER_CALL // per_query, 1, MOST_QUERIES_PER_CALL))

    def __call__(self, query: np.ndarray) -> Chunk:
        """Tokens [Q, P, C] -> logits [Q, N], and what there is to draw of the first round."""
        return jax.tree.map(lambda *parts: np.concatenate(parts), *self.chunks(query))

    def chunks(self, query: np.ndarray) -> Iterator[Chunk]:
        """The same, a few queries at a time."""
        together = self.head.module.transductive
        size = len(query) if together else self.queries_per_call
        count = min(len(self.rows), ROUNDS_TO_SETTLE) if together else len(self.rows)
        for start in range(0, len(query), size):
            chunk = jax.device_put(padded(own := query[start : start + size], size))
            each = (self._round(number, chunk) for number in range(count))
            logits, extras = jax.device_get(next(each))
            logits = sum((np.asarray(scores.logits) for scores in each), logits)[: len(own)] / count
            inference.check_numbers(self.head.module, inference.are_numbers(logits))
            yield logits, {name: values[: len(own)] for name, values in extras.items()}

    def _round(self, number: int, query: Array) -> Scores:
        if number < len(self._fitted):
            return _score(*self.head, self._fitted[number], query)
        fitted = _fit(*self.head, self.table, self.rows[number])
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(fitted))
        if (number + 1) * size <= MOST_FITTED_BYTES:
            self._fitted[number : number + 1] = [fitted]
        return _score(*self.head, fitted, query)


def _compiled(function: Callable[..., Any]) -> Any:
    """Compile, at exact precision, a function whose first argument is a head."""
    return jax.jit(precision.exact(function), static_argnums=0)


@_compiled
def _fit(head: Head, variables: Variables, table: Array, rows: Array) -> tuple[State, Array]:
    support = prepared(head.bind(variables), Support.full(table[rows]))
    return inference.fit(Bound(head, variables), support), support.mask


@_compiled
def _score(head: Head, variables: Variables, fitted: tuple[State, Array], query: Array) -> Scores:
    query = head.bind(variables).prepare(query)
    return _to_draw(head, inference.score_fitted(Bound(head, variables), *fitted, query))


def _to_draw(head: Head, scores: Scores) -> Scores:
    """The scores with only the extra that a gallery draws."""
    name = head.drawn_as and head.drawn_as.value
    return Scores(scores.logits, {name: scores.extras[name]} if name else {})
