"""Episodes and batches as rows of a table, drawn on the device.

The seed and an episode's number fix the episode, whatever else is drawn and in what order.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fsl_jax.data.table import ClassIndex

BLOCK = 1024  # episodes drawn per call


@dataclasses.dataclass(frozen=True)
class Task:
    ways: int
    shots: int
    queries: int  # per class; on average, if imbalanced
    unlabeled: int = 0  # per class, distractors included
    distractors: int = 0  # further classes that appear only among the unlabelled images
    dirichlet: float = 0.0  # concentration of the queries' class proportions; 0 is balanced

    @property
    def varies(self) -> bool:
        """Whether each episode draws its own ways and shots, as `data.varying` does."""
        return not self.ways

    @property
    def labeled_needed(self) -> int:
        """Imbalanced queries may all fall in one class."""
        return self.shots + self.queries * (self.ways if self.dirichlet else 1)

    @property
    def images(self) -> int:
        pool = (self.ways + self.distractors) * self.unlabeled
        return self.ways * (self.shots + self.queries) + pool

    def unpack(self, items: Any) -> tuple[Any, Any, Any]:
        """An episode's items [images, ...] -> support [N, S, ...], query [Q, ...], unlabelled."""
        first, second = self.ways * self.shots, self.ways * (self.shots + self.queries)
        support = items[:first].reshape(self.ways, self.shots, *items.shape[1:])
        return support, items[first:second], items[second:]


class Episode(NamedTuple):
    rows: Any  # [images], in the order of `Task.unpack`
    labels: Any  # [Q], each query's place in `classes`
    classes: Any  # [N]


def without_replacement(key: Array, sizes: Array, count: int) -> Array:
    """For each of sizes [M], `count` different integers below it, in random order: [M, count].

    Draw k is a rank among the items that the earlier draws left (a Lehmer code), so the cost does
    not depend on the sizes, as a shuffle's would. A larger count extends the same sample.
    """
    draws = jnp.arange(count)[:, None]
    left = jnp.maximum(sizes - draws, 1).astype(jnp.uint32)
    ranks = (jax.random.bits(key, left.shape) % left).astype(jnp.int32)

    def skip_taken(i: Array, ranks: Array) -> Array:
        taken = count - 2 - i
        return ranks + ((draws > taken) & (ranks >= ranks[taken]))

    return lax.fori_loop(0, count - 1, skip_taken, ranks).T


def sample_episode(key: Array, index: ClassIndex, task: Task) -> Episode:
    class_key, image_key, unlabeled_key, proportion_key, label_key = jax.random.split(key, 5)
    starts, counts, labeled = map(jnp.asarray, index)
    drawn = without_replacement(class_key, jnp.array([len(starts)]), task.ways + task.distractors)[
        0
    ]
    classes = drawn[: task.ways]
    rows = without_replacement(image_key, labeled[classes], task.labeled_needed)
    rows += starts[classes, None]
    # Queries come first in the draw, so that tasks that differ only in shots share them.
    candidates, support = rows[:, : -task.shots], rows[:, -task.shots :]

    labels = jnp.repeat(jnp.arange(task.ways), task.queries)
    query = candidates.ravel()
    if task.dirichlet:
        log_proportions = jax.random.loggamma(proportion_key, task.dirichlet, (task.ways,))
        labels = jax.random.categorical(label_key, log_proportions, shape=labels.shape)
        query = candidates[labels, jnp.arange(len(labels))]

    parts = [support.ravel(), query]
    if task.unlabeled:
        pool = without_replacement(unlabeled_key, (counts - labeled)[drawn], task.unlabeled)
        parts.append((pool + (starts + labeled)[drawn, None]).ravel())
    return Episode(jnp.concatenate(parts), labels, classes)


@functools.partial(jax.jit, static_argnames="task")
def _sample_block(key: Array, first: int, index: ClassIndex, task: Task) -> Episode:
    def sample(number: Array) -> Episode:
        return sample_episode(jax.random.fold_in(key, number), index, task)

    return jax.vmap(sample)(first + jnp.arange(BLOCK))


def episodes(
    key: Array, index: ClassIndex, task: Task, per_batch: int, first: int = 0
) -> Iterator[Episode]:
    """Episodes `first`, `first + 1` and so on without end, stacked `per_batch` at a time."""
    waiting: list[Episode] = []
    for start in itertools.count(first, BLOCK):
        waiting.append(jax.device_get(_sample_block(key, start, index, task)))
        fields = [np.concatenate(field) for field in zip(*waiting, strict=True)]
        while len(fields[0]) >= per_batch:
            yield Episode(*(field[:per_batch] for field in fields))
            fields = [field[per_batch:] for field in fields]
        waiting = [Episode(*fields)]


def shuffled_batches(key: Array, rows: np.ndarray, size: int, first: int) -> Iterator[np.ndarray]:
    """Batch `first` and those after it. Each epoch is a new shuffle, less its last part batch."""
    per_epoch = len(rows) // size
    first_epoch, skip = divmod(first, per_epoch)
    for epoch in itertools.count(first_epoch):
        order = np.asarray(jax.random.permutation(jax.random.fold_in(key, epoch), rows))
        yield from order[: per_epoch * size].reshape(per_epoch, size)[skip:]
        skip = 0
