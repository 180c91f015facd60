"""Which photos are most worth labelling next: those that the most doubtful ones are like."""

import heapq

import numpy as np

from fsl_jax.classifier.core import Answer
from fsl_jax.errors import UserError

CANDIDATES, MOST = 2000, 1000


def check_count(count: int) -> None:
    if not 0 <= count <= MOST:
        raise UserError(f"From 0 to {MOST:,} photos can be named for labelling, not {count}.")


class Shortlist:
    """It sees the answers one by one, and holds only the most doubtful."""

    def __init__(self, count: int) -> None:
        check_count(count)
        self._count = count
        self._held: list[tuple[float, int, float, np.ndarray]] = []

    def add(self, place: int, answer: Answer) -> None:
        if answer.is_example or not self._count:
            return
        first, *second = answer.probabilities[answer.top(2)]
        doubt = 1 - first + second[0] if second else np.logaddexp(0, answer.anomaly)
        nearest = answer.similarities.max(initial=0)
        heapq.heappush(self._held, (float(doubt), -place, nearest, answer.vector.copy()))
        if len(self._held) > CANDIDATES:
            heapq.heappop(self._held)

    def chosen(self) -> list[int]:
        """The places of the photos, the best first.

        Each in turn brings the doubtful photos nearest to a labelled one (facility location).
        """
        if not self._held:
            return []
        doubts, places, nearest, vectors = map(
            np.array, zip(*sorted(self._held)[::-1], strict=True)
        )
        similarity = vectors @ vectors.T
        chosen: list[int] = []
        for _ in range(min(self._count, len(vectors))):
            worth = (similarity - nearest).clip(min=0) @ doubts
            worth[chosen] = -1
            chosen.append(best := int(worth.argmax()))
            nearest = np.maximum(nearest, similarity[best])
        return (-places[chosen]).tolist()
