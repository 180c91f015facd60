"""How far a mean accuracy can be trusted.

The papers' interval covers the drawing of episodes from the test images, and shrinks to nothing
with enough of them. But those images are a sample too. The accuracy's variance over other images of
the same classes is the sum of each image's squared influence on it (the infinitesimal jackknife).
"""

import math
from typing import Any, NamedTuple

import numpy as np

QUERY, SUPPORT, UNLABELED = range(3)
Z = 1.96


class Outcome(NamedTuple):
    """A test, in percent. The outcomes of the same episodes can be subtracted."""

    accuracies: np.ndarray  # [episodes]
    influences: np.ndarray  # [2, images], as the even and as the odd episodes measure them
    kept: float = 1.0  # the share of the queries' patches that the head's mask kept

    def minus(self, other: Outcome) -> Outcome:
        return Outcome(self.accuracies - other.accuracies, self.influences - other.influences)

    def summary(self) -> tuple[float, float, float]:
        """The mean, and the half-widths of its 95% intervals: the papers', and that over images.

        A product of two independent measures leaves out their noise, which a square would add.
        """
        mean, over_episodes = mean_and_interval(self.accuracies)
        variance = max(float(self.influences.prod(0).sum()), 0)
        student = Z + 10 / self.influences.shape[1]  # t's quantile, if a quarter of them matter
        return mean, over_episodes, math.hypot(over_episodes, student * math.sqrt(variance))


def mean_and_interval(values: np.ndarray) -> tuple[float, float]:
    """The mean over episodes, and the half-width of its 95% interval."""
    spread = values.std(ddof=1) if len(values) > 1 else 0.0
    return float(values.mean()), float(Z * spread / math.sqrt(len(values)))


class Tally:
    """Episodes -> their `Outcome`. `counts` are the images of each class, in the table's order."""

    def __init__(self, counts: np.ndarray, shots: float) -> None:
        self._shots, self._counts, self._episodes = shots, counts, 0
        self._accuracies: list[np.ndarray] = []
        self._credit, self._seen = np.zeros((2, 2, 3, counts.sum()))  # each [half, role, image]

    def add(
        self, support: np.ndarray, query: np.ndarray, hits: np.ndarray, unlabeled: Any = None
    ) -> None:
        """Episodes' rows [E, ...] in each role, and whether their queries were right [E, Q].

        A query is credited with its own part of the accuracy, and any other image with all of it.
        """
        accuracy = 100 * hits.mean(1)
        halves = (self._episodes + np.arange(len(hits)))[:, None] % 2
        for role, rows, credit in (
            (QUERY, query, 100 * hits / hits.shape[1]),
            (SUPPORT, support, accuracy[:, None]),
            (UNLABELED, query[:, :0] if unlabeled is None else unlabeled, accuracy[:, None]),
        ):
            places = (3 * halves + role) * self._seen.shape[2] + rows.reshape(len(rows), -1)
            np.add.at(
                self._credit.ravel(), places.ravel(), np.broadcast_to(credit, places.shape).ravel()
            )
            np.add.at(self._seen.ravel(), places.ravel(), 1.0)
        self._accuracies.append(accuracy)
        self._episodes += len(hits)

    def outcome(self) -> Outcome:
        """The classes are fixed, so an image counts only as it differs from its class."""
        starts = np.cumsum(self._counts) - self._counts
        credit, seen = (np.add.reduceat(x, starts, 2) for x in (self._credit, self._seen))
        usual = np.repeat(credit / np.maximum(seen, 1), self._counts, 2)
        by_role, peers = self._credit - self._seen * usual, np.repeat(self._counts, self._counts)
        # Shots are drawn without replacement, so those of a small class vary less than new ones.
        by_role[:, SUPPORT] *= (peers - 1) / np.maximum(peers - self._shots, 1)
        # The many unlabelled images are measured noisily, which must not cancel the others' part.
        by_role[:, UNLABELED] *= by_role[:, UNLABELED].prod(0).sum() > 0
        influences, unbiased = by_role.sum(1) / (self._episodes / 2), peers / (peers - 1)
        return Outcome(np.concatenate(self._accuracies), influences * np.sqrt(unbiased))
