"""One ridge regression on several views of the examples, and its settings by leave-one-out.

A view is a unit vector for each photo. The regression fits what the class names leave unexplained.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fsl_jax.classifier.calibration import log_softmax
from fsl_jax.classifier.regression import Moments, Regression, Targets, blocks

PENALTIES = {0.01: 0.2, 0.05: 0.5, 0.3: 0.2, 1.5: 0.1}  # each with its prior chance
FIRST_SHARES = {0.7: 0.85, 0.3: 0.15}  # of the first among joined networks
PATCH_SHARES = (0.0, 0.15, 0.4)
EVIDENCE = 0.5  # left-out examples share their fits, so each counts as less than one
SCALES = 2.0 ** np.arange(2, 6.1, 0.5)  # at the best of which a setting is judged
MOST_TRUST = 0.7
RIGHT_NAMES = 0.7  # the share of the photos that names guess, where they fit
COUNT_POWER = 0.3
RARE, LEAST_MISTAKES = 1 / 3, 0.1  # of the median class's examples; and of all answers


class Setting(NamedTuple):
    first_share: float
    patch_share: float
    penalty: float

    def shares(self, networks: int) -> list[float]:
        """Of each network's vector, and last of the patches."""
        others = [(1 - self.first_share) / (networks - 1) for _ in range(networks - 1)]
        whole = [self.first_share, *others] if others else [1.0]
        return [*(share * (1 - self.patch_share) for share in whole), self.patch_share]


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """Views [M, C], the examples' classes [M], and what the names alone guess for some rows."""

    views: Sequence[np.ndarray]
    shares: Sequence[float]
    labels: np.ndarray
    guesses: Targets | None

    @functools.cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.labels)

    @property
    def weights(self) -> np.ndarray:
        """Every class weighs the same in all, however many examples it has."""
        return self.counts.mean() / self.counts[self.labels]

    @functools.cached_property
    def regression(self) -> Regression:
        return Regression(joined(self.views, self.shares), self.weights)

    def one_hot(self, rows: np.ndarray) -> np.ndarray:
        return (self.labels[rows, None] == np.arange(len(self.counts))).astype(np.float32)

    def gains(self, penalty: float) -> np.ndarray:
        """Where the fit passes through each example, only these factors lift a small class."""
        power = COUNT_POWER * self.regression.freedom(penalty)
        return ((self.counts.mean() / self.counts) ** power).astype(np.float32)

    def left_out(self, penalty: float, trust: float, rows: np.ndarray) -> np.ndarray:
        """The scores [B, N] of these rows, each from a fit without it."""
        of_labels, of_names = self._misses(penalty, rows)
        own = self.one_hot(rows)
        # A new fit would give the rest of the row's class its weight, and a higher gain.
        power = 1 - (1 - COUNT_POWER) * self.regression.freedom(penalty)
        lift = np.float32((self.counts / (self.counts - 1).clip(min=1)) ** power)
        by_examples = (own - of_labels - 1 / len(self.counts)) * (1 + own * (lift - 1))
        return (by_examples + trust * of_names) * self.gains(penalty)

    def restraint(self, scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Factors [N] that keep a rare class from taking more than its share of the mistakes.

        Its own few examples cannot show how far it reaches. The others' left-out `scores` do.
        """
        factors, rare = np.ones(len(self.counts)), self.counts <= RARE * np.median(self.counts)
        scores, labels = (x[~rare[self.labels[rows]]] for x in (scores, self.labels[rows]))
        if rare.any() and len(labels) > 1:
            usual = np.where(rare, -np.inf, scores)
            mistakes = max(np.mean(usual.argmax(1) != labels), LEAST_MISTAKES)
            allowed = max(round(mistakes * len(labels) / len(rare)), 1)
            ratios = scores[:, rare] / usual.max(1, keepdims=True).clip(min=1e-3)
            factors[rare] = 1 / np.sort(ratios, 0)[-1 - allowed].clip(min=1)
        return factors

    @functools.cached_property
    def names_fit(self) -> float:
        """The chance that the names describe the classes, from how they guess the examples'."""
        if not (guesses := self.guesses):
            return 0.0

        def of_own_class(rows: np.ndarray) -> np.ndarray:
            sharpened = guesses(rows) ** 2  # they come softened
            return (sharpened * self.one_hot(rows)).sum(1) / sharpened.sum(1)

        own = np.concatenate([of_own_class(rows) for rows in blocks(len(self.labels))])
        ratios = RIGHT_NAMES * own * len(self.counts) + 1 - RIGHT_NAMES  # to guessing at random
        # Names that say nothing either way do not fit.
        evidence = np.log(ratios) @ np.minimum(self.weights, 1) - min(0.4 * len(own), 3)
        return float(np.exp(-np.logaddexp(0, -evidence)))

    def trust(self, penalty: float, rows: np.ndarray) -> float:
        """How much of what the examples miss the names make up. It needs no second example."""
        of_labels, of_names = self._misses(penalty, rows)
        weights = self.weights[rows]
        gain, size = (weights @ (x * of_names).sum(1) for x in (of_labels, of_names))
        return self.names_fit * float(np.clip(gain / max(size, 1e-6), 0, MOST_TRUST))

    def solve(self, penalty: float, trust: float) -> tuple[np.ndarray, np.ndarray]:
        """The kernel and the bias that give scores, before the names' own part and the gains."""
        kernel, bias = self.regression.solve(self._moments[0], penalty)
        if trust:
            named = self.regression.solve(self._moments[1], penalty)
            kernel, bias = kernel - trust * named[0], bias - trust * named[1]
        return kernel, bias - 1 / len(self.counts)

    @functools.cached_property
    def _moments(self) -> list[Moments]:
        return [self.regression.moments(own) for own in (self.one_hot, self.guesses) if own]

    def _misses(self, penalty: float, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        of_labels = self.regression.misses(self.one_hot, self._moments[0], penalty, rows)
        if not self.guesses:
            return of_labels, np.zeros_like(of_labels)
        return of_labels, self.regression.misses(self.guesses, self._moments[1], penalty, rows)


def joined(views: Sequence[np.ndarray], shares: Iterable[float]) -> np.ndarray:
    pairs = zip(views, shares, strict=True)
    return np.hstack([np.float32(share**0.5) * view for view, share in pairs if share])


def choose(problem: Problem, judges: np.ndarray, patch_chance: float) -> Setting:
    """The mean of the settings, each weighed by how well it predicts the left-out `judges`.

    Without any, as with one example per class, that leaves the prior.
    """
    networks, rows = len(problem.views) - 1, np.arange(len(problem.labels))
    patch_prior = (1 - patch_chance, 0.6 * patch_chance, 0.4 * patch_chance)
    patch_shares = {k: v for k, v in zip(PATCH_SHARES, patch_prior, strict=True) if v}
    first_shares = FIRST_SHARES if networks > 1 else {1.0: 1.0}
    settings, fits = [], []
    for first, patch in itertools.product(first_shares, patch_shares):
        own = dataclasses.replace(problem, shares=Setting(first, patch, 0).shares(networks))
        for penalty in PENALTIES:
            fit = np.log(first_shares[first] * patch_shares[patch] * PENALTIES[penalty])
            if len(judges):
                scores = own.left_out(penalty, own.trust(penalty, rows), judges)
                fit += EVIDENCE * _likelihood(scores, problem.labels[judges])
            settings.append((first, patch, np.log(penalty)))
            fits.append(fit)
    first, patch, log_penalty = np.exp(log_softmax(np.array(fits))) @ settings
    return Setting(
        float(first), round(float(patch), 1 + (patch > 0.03)), float(np.exp(log_penalty))
    )


def _likelihood(scores: np.ndarray, labels: np.ndarray) -> float:
    """The log-likelihood at the best scale. One wrong label cannot ruin it."""
    own = np.arange(len(labels)), labels
    each = (np.logaddexp(log_softmax(scale * scores)[own], -5).sum() for scale in SCALES)
    return float(max(each))
