"""How unlike all the examples a photo is, as a whole and patch by patch (Roth et al., 2022)."""

import dataclasses
import functools

import numpy as np

from fsl_jax.classifier import patches
from fsl_jax.classifier.examples import Examples
from fsl_jax.errors import UserError

NEIGHBOURS = 24  # the examples most like a photo, among whose patches its own look for a match
WORST_PATCHES = 3
MOST_LEFT_OUT = 200
LEAST_SPREAD = 0.1  # of the mean distance, since a few examples may happen to agree


@dataclasses.dataclass(frozen=True, eq=False)
class Novelty:
    examples: Examples

    def __call__(self, similarity: np.ndarray, own: np.ndarray) -> tuple[float, np.ndarray]:
        """A photo's cosines with the examples [M] and its patches -> its score, and each patch's.

        Both count standard deviations above what the examples reach when they are left out.
        """
        distances, by_patch = self._distances(similarity, own)
        mean, spread = self._usual
        return float(self._score(distances)), (by_patch - mean[1]) / spread[1]

    def threshold(self, share: float) -> float:
        """Above it a photo is unknown. About this `share` of the others are above it too.

        With single examples only, it is how unlike the classes typically are.
        """
        if not 0 <= share < 1:
            raise UserError(f"unknown is a share from 0 to below 1, such as 0.05, not {share}.")
        scores = self._score(self._left_out)
        if len(self.examples.labels) == len(self.examples.classes):
            return float(np.median(scores))
        return float(np.quantile(scores, 1 - share, method="weibull"))

    def _score(self, distances: np.ndarray) -> np.ndarray:
        """Among varied scenes every photo has patches that match nothing, so those count less."""
        mean, spread = self._usual
        return (distances - mean) / spread @ (1 - self._same_scene, self._same_scene)

    def _distances(self, similarity: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """To the nearest example and of the worst patches [2]; and of each patch."""
        table, whole = self.examples.patches, 1 - similarity.max()
        if not table.size:
            return np.array([whole, 0]), np.empty(0)
        nearest = np.argsort(-similarity)[: min(NEIGHBOURS, np.isfinite(similarity).sum())]
        by_patch = 1 - patches.best_matches(own, table[nearest]).max(0)
        return np.array([whole, np.sort(by_patch)[-WORST_PATCHES:].mean()]), by_patch

    @functools.cached_property
    def _left_out(self) -> np.ndarray:
        """[rows, 2]. A class's only example would count as a stranger."""
        e, found = self.examples, []
        rows = np.flatnonzero(np.bincount(e.indices)[e.indices] > 1)
        rows = rows if len(rows) else np.arange(len(e.labels))
        for row in rows[:: -(-len(rows) // MOST_LEFT_OUT)]:
            similarity = e.vectors @ e.vectors[row]
            similarity[row] = -np.inf
            found.append(self._distances(similarity, e.patches[row])[0])
        return np.array(found)

    @functools.cached_property
    def _usual(self) -> tuple[np.ndarray, np.ndarray]:
        mean = self._left_out.mean(0)
        return mean, np.maximum(self._left_out.std(0), LEAST_SPREAD * mean + 1e-6)

    @functools.cached_property
    def _same_scene(self) -> float:
        return patches.same_scene(self.examples)
