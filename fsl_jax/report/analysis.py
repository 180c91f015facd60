"""Run a finished model on a sample of its test images, and count where it goes wrong."""

import collections
import math
from typing import NamedTuple

import numpy as np

from fsl_jax.data.feed import Feed
from fsl_jax.data.sampling import Task
from fsl_jax.data.table import Dataset, Split
from fsl_jax.evaluation import inference
from fsl_jax.evaluation.episodes import Protocol, predictions
from fsl_jax.model.network import Network
from fsl_jax.types import Bound, Prepared

IMAGES, MOST_PER_CLASS = 4000, 100  # enough for pictures, and quick to embed
MISTAKES, MISTAKES_PER_CLASS = 12, 2


class Sample(NamedTuple):
    """The first images of each class, and what the model makes of them."""

    encoder: Bound
    head: Bound
    split: Split
    task: Task  # the run's first, with balanced queries and no unlabelled images
    tokens: np.ndarray  # [rows, P, C]
    prepared: Prepared  # the head's, of each row
    vectors: np.ndarray  # [rows, C], the whole backbone's mean token

    @property
    def has_images(self) -> bool:
        return self.split.images.ndim == 4


class Mistake(NamedTuple):
    row: int
    wrong: int  # the episodes in which it was misclassified
    seen: int  # the episodes in which it was a query
    rival: int  # the row of a support image of the class that it was most often taken for


class Errors(NamedTuple):
    confusion: np.ndarray  # [true class, predicted class], counts of queries
    mistakes: list[Mistake]

    @property
    def shares(self) -> np.ndarray:
        """Percent of each class's queries. NaN for a class that no episode drew."""
        totals = self.confusion.sum(1, keepdims=True)
        return 100 * self.confusion / np.where(totals, totals, np.nan)

    def ranked_classes(self) -> np.ndarray:
        """The classes that episodes drew, the least accurate first."""
        drawn = np.flatnonzero(self.confusion.any(1))
        return drawn[np.argsort(self.shares.diagonal()[drawn], kind="stable")]

    def ranked_pairs(self) -> list[tuple[int, int]]:
        """(true, predicted) classes that were confused, the greatest share first."""
        pairs = np.argwhere(self.confusion)
        pairs = pairs[pairs[:, 0] != pairs[:, 1]]
        order = np.argsort(-self.shares[tuple(pairs.T)], kind="stable")
        return [(true, predicted) for true, predicted in pairs[order].tolist()]


def embed_sample(network: Network, dataset: Dataset) -> Sample:
    options = network.settings.eval
    whole = dataset.splits[options.split]
    task = Task(options.tasks[0].ways, options.shots[0], options.queries)
    enough = max(min(IMAGES // len(whole.classes), MOST_PER_CLASS), task.labeled_needed)
    per_class = options.images_per_class or enough
    Protocol((task,), 1, images_per_class=per_class).check(whole)
    counts = np.minimum(whole.counts, per_class)
    split = Split(whole.name, whole.images[whole.first_rows(per_class)], whole.classes, counts)

    encoder = network.encoder
    head = inference.with_training_mean(encoder, network.head, dataset.splits["train"].images)
    tokens, prepared = inference.embed(encoder, [None, head], split.images)
    plain = tokens
    if encoder.module.blocks is not None:
        (plain,) = inference.embed(network.whole_encoder, [None], split.images)
    return Sample(encoder, head, split, task, tokens, prepared, plain.mean(1))


def count_errors(sample: Sample, episodes: int, seed: int) -> Errors:
    split, task = sample.split, sample.task
    features = Feed(sample.prepared, math.inf)
    queries, chosen = [], []
    batches = predictions(sample.head, features, split.index(), task, episodes, seed)
    for episode, guess, _ in batches:
        support, query, _ = task.unpack(episode.rows.T)
        queries.append(query.T.ravel())
        chosen.append(np.take_along_axis(support[:, 0].T, guess, 1).ravel())
    return tally(split.labels, np.concatenate(queries), np.concatenate(chosen))


def tally(labels: np.ndarray, queries: np.ndarray, chosen: np.ndarray) -> Errors:
    """Each query's row, and a support row of the class that it was given. `labels` is by row."""
    confusion = np.zeros((labels.max() + 1,) * 2, np.int32)
    np.add.at(confusion, (labels[queries], labels[chosen]), 1)
    missed = labels[queries] != labels[chosen]
    seen = np.bincount(queries, minlength=len(labels))
    wrong = np.bincount(queries[missed], minlength=len(labels))

    mistakes: list[Mistake] = []
    shown: collections.Counter[int] = collections.Counter()
    # The added 2 puts 40 misses of 40 ahead of 1 of 1.
    for row in np.argsort(-wrong / (seen + 2), kind="stable")[: np.count_nonzero(wrong)]:
        shown[labels[row]] += 1
        if shown[labels[row]] <= MISTAKES_PER_CLASS and len(mistakes) < MISTAKES:
            rivals = chosen[missed & (queries == row)]
            rival = rivals[labels[rivals] == np.bincount(labels[rivals]).argmax()][0]
            mistakes.append(Mistake(int(row), int(wrong[row]), int(seen[row]), int(rival)))
    return Errors(confusion, mistakes)
