"""Weighted ridge regression with a free intercept, for any penalty, and its leave-one-out.

It runs on the host, where a new number of examples needs no compilation.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

BLOCK = 1024  # rows whose targets are held at once

Targets = Callable[[np.ndarray], np.ndarray]  # rows [B] -> their targets [B, N]


class Moments(NamedTuple):
    """All that a fit needs of its targets."""

    mean: np.ndarray  # [N]
    products: np.ndarray  # [R, N], with the examples' coordinates


class Regression:
    """On vectors [M, C] with weights [M], in their R principal directions."""

    def __init__(self, vectors: np.ndarray, weights: np.ndarray) -> None:
        self.weights = weights = weights.astype(np.float32)
        self.centre = weights @ vectors / weights.sum()
        x = (vectors - self.centre) * (root := np.sqrt(weights)[:, None])
        wide = len(x) < x.shape[1]
        spectrum, directions = np.linalg.eigh(x @ x.T if wide else x.T @ x)
        kept = spectrum > 1e-6 * spectrum[-1] + 1e-9
        self.spectrum, directions = spectrum[kept], directions[:, kept]
        self.basis = x.T @ directions / np.sqrt(self.spectrum) if wide else directions  # [C, R]
        self.coordinates = (directions * np.sqrt(self.spectrum) if wide else x @ directions) / root

    def freedom(self, penalty: float) -> float:
        """From 0, where the fit averages over the examples, to 1, where it passes through each."""
        return float((1 + np.sum(self.spectrum / (self.spectrum + penalty))) / len(self.weights))

    def moments(self, targets: Targets) -> Moments:
        mean, products = 0, 0
        for rows in blocks(len(self.weights)):
            weighted = self.weights[rows, None] * targets(rows)
            mean, products = mean + weighted.sum(0), products + self.coordinates[rows].T @ weighted
        return Moments(mean / self.weights.sum(), np.asarray(products))

    def solve(self, moments: Moments, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """The kernel [C, N] and the bias [N]."""
        kernel = self.basis @ (moments.products / (self.spectrum + penalty)[:, None])
        return kernel, moments.mean - self.centre @ kernel

    def misses(
        self, targets: Targets, moments: Moments, penalty: float, rows: np.ndarray
    ) -> np.ndarray:
        """Each row's targets, less what a fit without that row predicts (Allen, 1974): [B, N]."""
        own = self.coordinates[rows]
        shrunk = own / (self.spectrum + penalty)
        leverage = self.weights[rows] * ((own * shrunk).sum(1) + 1 / self.weights.sum())
        fitted = shrunk @ moments.products + moments.mean
        return (targets(rows) - fitted) / np.maximum(1 - leverage, 1e-6)[:, None]


def blocks(count: int) -> list[np.ndarray]:
    return np.split(np.arange(count), range(BLOCK, count, BLOCK))
