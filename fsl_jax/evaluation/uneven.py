"""Testing on episodes of varying ways and shots, padded to a few shapes."""

import collections
import functools
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax import Array

from fsl_jax.data import varying
from fsl_jax.data.feed import Feed, Rows
from fsl_jax.data.table import ClassIndex
from fsl_jax.evaluation import inference
from fsl_jax.evaluation.intervals import Outcome, Tally
from fsl_jax.heads.base import Head
from fsl_jax.runtime import parallel
from fsl_jax.runtime.console import progress
from fsl_jax.runtime.overlap import overlapped
from fsl_jax.types import Bound, Support, Variables

Shape = tuple[int, ...]  # ways, slots and queries


def outcome(
    head: Bound, features: Feed, index: ClassIndex, episodes: int, seed: int, self_training: bool
) -> Outcome:
    """Episodes of up to 8, 16, 32 and 50 ways each share one compiled program.

    A method that uses the queries together must see no padding among them, and gets one for each
    number of queries.
    """
    drawn = [varying.episode(seed, number, index) for number in range(episodes)]
    together, groups = self_training or head.module.transductive, collections.defaultdict(list)
    for number, (ways, _, queries) in enumerate(episode.shape for episode in drawn):
        groups[queries if together else (ways - 1).bit_length()].append(number)
    guesses: dict[int, tuple[np.ndarray, float]] = {}
    with progress("varying ways and shots", episodes, "episode") as bar:
        for numbers in groups.values():
            found = _predictions(head, features, [drawn[n] for n in numbers], self_training)
            for number, result in zip(numbers, found, strict=False):
                guesses[number] = result
                bar.update()

    shots = np.mean([len(rows) for episode in drawn for rows in episode.support])
    tally = Tally(index.counts, float(shots))
    for number, (support, query) in enumerate(drawn):
        guess = guesses[number][0][: query.size]
        inference.check_numbers(head.module, guess >= 0)
        hits = guess.reshape(query.shape) == np.arange(len(query))[:, None]
        tally.add(np.concatenate(support)[None], query.reshape(1, -1), hits.reshape(1, -1))
    return tally.outcome()._replace(kept=float(np.mean([kept for _, kept in guesses.values()])))


def _predictions(
    head: Bound, features: Feed, episodes: Sequence[varying.Uneven], self_training: bool
) -> Iterator[tuple[np.ndarray, float]]:
    shape, devices = tuple(np.max([e.shape for e in episodes], 0).tolist()), jax.device_count()

    def fetch(start: int) -> tuple[None, tuple[Rows, np.ndarray]]:
        padded = (_padded(episode, shape) for episode in episodes[start : start + devices])
        rows, real = map(np.stack, zip(*padded, strict=True))
        return None, (features.rows(rows), parallel.divide(real))

    run, calls = _predictor(head.module, self_training), range(0, len(episodes), devices)
    for _, found in overlapped(run, parallel.replicate(head.variables), features.map(fetch, calls)):
        yield from zip(*found, strict=True)


def _padded(episode: varying.Uneven, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the support's slots and then of the queries, and which slots [N, S] are real."""
    support = np.full(shape[:2], -1)
    for slots, rows in zip(support, episode.support, strict=False):
        slots[: len(rows)] = rows
    rows = np.append(support.clip(0), np.resize(episode.query, shape[2]))
    return rows.astype(np.int32), support >= 0


@functools.cache
def _predictor(head: Head, self_training: bool) -> parallel.Mapped:
    def run(variables: Variables, share: tuple[Rows, Array]) -> tuple[Array, Array]:
        rows, (real,) = share
        parts = rows.index[0, : real.size].reshape(real.shape), rows.index[0, real.size :]
        tokens, query = (rows.replace(index=part).take() for part in parts)
        support = Support(tokens, Support.full(tokens).mask & real[..., None])
        found = inference.guesses(Bound(head, variables), support, query, self_training)
        return parallel.gather(jax.tree.map(lambda x: x[None], found))

    return parallel.Mapped(run)
