"""Which photos are most worth labelling next: doubtful ones that are unlike each other."""

import heapq

import numpy as np

from fsl_jax.classifier.core import Answer
from fsl_jax.errors import UserError

CANDIDATES_EACH, MOST = 20, 1000


def check_count(count: int) -> None:
    if not 0 <= count <= MOST:
        raise UserError(f"From 0 to {MOST:,} photos can be named for labelling, not {count}.")


class Shortlist:
    """It sees the answers one by one, and holds only the most doubtful."""

    def __init__(self, count: int) -> None:
        check_count(count)
        self._count = count
        self._held: list[tuple[float, int, np.ndarray]] = []

    def add(self, place: int, answer: Answer) -> None:
        if answer.is_example:
            return
        first, *second = answer.probabilities[answer.top(2)]
        doubt = 1 - first + second[0] if second else np.logaddexp(0, answer.anomaly)
        heapq.heappush(self._held, (float(doubt), -place, answer.vector.copy()))
        if len(self._held) > CANDIDATES_EACH * self._count:
            heapq.heappop(self._held)

    def chosen(self) -> list[int]:
        """The places of the photos, the best first. A label also settles the photos like it."""
        if not self._held:
            return []
        doubts, places, vectors = map(np.array, zip(*sorted(self._held)[::-1], strict=True))
        distances = np.ones(len(vectors))
        chosen: list[int] = []
        for _ in range(min(self._count, len(vectors))):
            worth = doubts * distances
            worth[chosen] = -1
            chosen.append(best := int(worth.argmax()))
            distances = np.minimum(distances, (1 - vectors @ vectors[best]).clip(min=0) ** 0.5)
        return (-places[chosen]).tolist()
