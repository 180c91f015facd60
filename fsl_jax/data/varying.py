"""Episodes of varying ways and shots, as Meta-Dataset draws them (Triantafillou et al., 2020)."""

from typing import NamedTuple

import numpy as np

from fsl_jax.data.sampling import Task
from fsl_jax.data.table import ClassIndex

LEAST_WAYS, MOST_WAYS = 5, 50
MOST_QUERIES = 10  # per class
MOST_SUPPORT, MOST_FROM_ONE_CLASS = 500, 100
TASK = Task(0, 0, MOST_QUERIES)
SMALLEST = Task(LEAST_WAYS, 1, 1)  # what a split must be able to give


class Uneven(NamedTuple):
    support: list[np.ndarray]  # each class's rows
    query: np.ndarray  # [N, queries per class]

    @property
    def shape(self) -> tuple[int, int, int]:
        """Its ways, its most shots and its queries."""
        return len(self.support), max(map(len, self.support)), self.query.size


def episode(seed: int, number: int, index: ClassIndex) -> Uneven:
    # NumPy promises that this generator, unlike its newer ones, will never change.
    random = np.random.RandomState([seed, number])
    ways = random.randint(LEAST_WAYS, min(MOST_WAYS, len(index.starts)) + 1)
    classes = random.permutation(len(index.starts))[:ways]
    sizes = index.labeled[classes]
    queries = min(MOST_QUERIES, sizes.min() // 2)
    offered = np.minimum(sizes - queries, MOST_FROM_ONE_CLASS)
    total = min(np.floor(random.uniform() * offered + 1).sum(), MOST_SUPPORT)
    weights = sizes * np.exp(random.uniform(np.log(0.5), np.log(2), ways))
    shots = np.minimum(np.floor(weights / weights.sum() * (total - ways)) + 1, sizes - queries)
    rows = [
        start + random.permutation(size)
        for start, size in zip(index.starts[classes], sizes, strict=True)
    ]
    support = [own[queries : queries + int(count)] for own, count in zip(rows, shots, strict=True)]
    return Uneven(support, np.array([own[:queries] for own in rows]))
