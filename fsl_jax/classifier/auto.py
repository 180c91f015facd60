"""The head `auto`: a linear classifier on whole photos, their rare patches and the class names."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from fsl_jax.classifier import calibration, patches, tuning
from fsl_jax.classifier.audit import Audit
from fsl_jax.classifier.embedding import Photo
from fsl_jax.classifier.examples import Examples, unit
from fsl_jax.classifier.names import Names
from fsl_jax.classifier.regression import blocks
from fsl_jax.runtime.console import progress

MOST_TUNING, LEAST_EACH = 600, 5  # examples that choose the settings, and of each class among them
NAMES_TEMPERATURE = 2.5  # a text tower is too sure among classes that are alike


class Linear(NamedTuple):
    """All that the examples gave, as it is saved."""

    shares: np.ndarray  # of each network's vector, and last of the patches
    penalty: np.ndarray
    trust: np.ndarray  # in the names
    kernel: np.ndarray  # [C, N]
    bias: np.ndarray  # [N]
    gains: np.ndarray  # [N], which turn scores into logits at the usual scale


@dataclasses.dataclass(frozen=True, eq=False)
class Auto:
    examples: Examples
    widths: Sequence[int]  # of the joined networks' vectors
    names: Names
    seen: Collection[str] = ()  # the digests of the examples that the network has trained on
    stored: tuple[Linear, Audit] | None = None

    photos_per_call = 64

    def __call__(self, photos: Sequence[Photo]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Logits [Q, N]."""
        shares, _, trust, kernel, bias, gains = self.linear
        vectors = np.stack([photo.tokens.mean(0) for photo in photos])
        rare = [patches.rare_part(x.patches, self._bank) for x in photos] if shares[-1] else []
        scores = tuning.joined(self._views(vectors, rare), shares) @ kernel + bias
        if trust:
            scores += trust * self._guesses(vectors)
        return self.audit.sharpness * gains * scores, {}

    @property
    def linear(self) -> Linear:
        return self._fitted[0]

    @property
    def audit(self) -> Audit:
        return self._fitted[1]

    @functools.cached_property
    def _fitted(self) -> tuple[Linear, Audit]:
        if self.stored:
            return self.stored
        labels, ways = self.examples.indices, len(self.examples.classes)
        rows, sample = np.arange(len(labels)), self._tuning_rows()
        by_wholes = tuning.Setting(0.5, 0, 0).shares(len(self.widths))
        # Where all pictures are alike and the names explain nothing, details must tell them apart.
        by_details = patches.same_scene(self.examples) * (
            1 - self._problem(sample, by_wholes).names_fit
        )
        chance = float(np.clip(by_details, 0.03, 0.85)) * bool(self.examples.patches.size)
        trial = self._problem(sample, tuning.Setting(0.5, chance, 0).shares(len(self.widths)))
        setting = tuning.choose(trial, np.flatnonzero(self._testable[sample]), chance)

        problem = self._problem(rows, setting.shares(len(self.widths)))
        penalty, every = setting.penalty, calibration.stride(len(rows), ways)
        trust, some = problem.trust(penalty, rows[::every]), rows[::every]
        restraint = problem.restraint(problem.left_out(penalty, trust, some), some)
        scale = _usual_scale(ways, by_details) * restraint

        def left_out(part: np.ndarray) -> np.ndarray:
            return scale * problem.left_out(penalty, trust, part)

        audit, tested = Audit.of(labels), rows[self._testable]
        if len(some := tested[::every]):
            sharpness = calibration.fit_sharpness(left_out(some), labels[some], known=True)
            parts = (tested[block] for block in blocks(len(tested)))
            audit = Audit.of(labels, ((part, left_out(part)) for part in parts), sharpness)
        chosen = map(np.array, (problem.shares, penalty, trust))
        gains = scale * problem.gains(penalty)
        return Linear(*chosen, *problem.solve(penalty, trust), gains), audit  # type: ignore[call-arg]

    def _problem(self, rows: np.ndarray, shares: Sequence[float]) -> tuning.Problem:
        vectors = self.examples.tokens[rows].mean(1)
        classes, labels = np.unique(self.examples.indices[rows], return_inverse=True)
        views = self._views(vectors, self._rare_parts(rows) if shares[-1] else [])

        def guesses(part: np.ndarray) -> np.ndarray:
            return self._guesses(vectors[part], classes)

        return tuning.Problem(views, shares, labels, guesses if self.names.vectors else None)

    def _views(self, vectors: np.ndarray, rare: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [*map(unit, np.split(vectors, np.cumsum(self.widths)[:-1], 1)), np.array(rare)]

    def _guesses(self, vectors: np.ndarray, among: np.ndarray | slice = slice(None)) -> np.ndarray:
        logits = self.names.logits(vectors, self.examples.classes)[:, among]
        return calibration.softmax(logits / NAMES_TEMPERATURE).astype(np.float32)

    def _rare_parts(self, rows: np.ndarray) -> list[np.ndarray]:
        """An example is not matched with itself."""
        table, bank, found = self.examples.patches, patches.bank(self.examples), self._rare
        with progress("patches", len(new := set(rows) - found.keys()), "photo") as bar:
            for row in new:
                found[row] = patches.rare_part(table[row], table[bank[bank != row]])
                bar.update()
        return [found[row] for row in rows]

    def _tuning_rows(self) -> np.ndarray:
        """Of very many classes the largest, and of each first the examples that can be tested."""
        members = sorted(self.examples.members, key=len, reverse=True)[: MOST_TUNING // LEAST_EACH]
        ranked = [own[np.argsort(~self._testable[own], kind="stable")] for own in members]
        ranks = np.concatenate([np.arange(len(own)) for own in ranked])
        return np.sort(np.concatenate(ranked)[np.argsort(ranks, kind="stable")[:MOST_TUNING]])

    @functools.cached_property
    def _testable(self) -> np.ndarray:
        labels = self.examples.indices
        unseen = [digest not in self.seen for digest in self.examples.digests]
        return (np.bincount(labels)[labels] > 1) & unseen

    @functools.cached_property
    def _bank(self) -> np.ndarray:
        return self.examples.patches[patches.bank(self.examples)]

    @functools.cached_property
    def _rare(self) -> dict[int, np.ndarray]:
        return {}


def _usual_scale(ways: int, by_details: float) -> float:
    """Fitted on photos of 5 to 99 classes. Where details decide, few examples say little."""
    return (6 + 3.4 * math.log(ways)) * (1 - 0.58 * by_details)
