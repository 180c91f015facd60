"""Cached features -> episodes -> their accuracies."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax import Array, lax

from fsl_jax.config.settings import Settings
from fsl_jax.data import sampling, varying
from fsl_jax.data.feed import Feed, Rows
from fsl_jax.data.sampling import Episode, Task
from fsl_jax.data.sizes import check_split
from fsl_jax.data.table import ClassIndex, Split, class_index
from fsl_jax.evaluation import inference, uneven
from fsl_jax.evaluation.intervals import Outcome, Tally
from fsl_jax.heads.base import Head, prepared
from fsl_jax.learners.base import Learner
from fsl_jax.runtime import devices, parallel
from fsl_jax.runtime.console import progress
from fsl_jax.runtime.overlap import overlapped
from fsl_jax.types import Bound, Support, Variables

CPU_GROUP_BYTES, CPU_CALL_BYTES = 2**22, 2**26


@dataclasses.dataclass(frozen=True)
class Protocol:
    """What is tested. Models tested under one protocol see the same episodes."""

    tasks: tuple[Task, ...]
    episodes: int
    seed: int = 0
    images_per_class: int = 0  # 0 is all
    labeled_fraction: float = 1.0  # support and queries come from this share of each class
    corruption: str = ""
    device_gb: float = 0.0

    @classmethod
    def for_test(cls, settings: Settings) -> Protocol:
        test, data = settings.eval, settings.data
        return cls(
            (varying.TASK,) if test.varying else test.tasks,
            test.episodes,
            test.seed,
            test.images_per_class,
            data.labeled_fraction,
            test.corruption,
            data.device_gb,
        )

    @classmethod
    def for_validation(cls, settings: Settings) -> Protocol:
        """The test's tasks, with balanced queries and clean images."""
        return cls(
            tuple(dataclasses.replace(task, dirichlet=0.0) for task in settings.eval.tasks),
            labeled_fraction=settings.data.labeled_fraction,
            device_gb=settings.data.device_gb,
            episodes=settings.validation.episodes,
            images_per_class=settings.validation.images_per_class,
        )

    def check(self, split: Split) -> None:
        """Refuse a split that is too small."""
        for task in sorted(self.tasks, key=lambda task: (-task.ways, -task.shots)):
            task = varying.SMALLEST if task.varies else task
            check_split(split, task, "eval", self.labeled_fraction, self.images_per_class)


def evaluate(
    encoder: Bound,
    heads: Sequence[Bound],
    split: Split,
    protocol: Protocol,
    self_training: bool = False,
) -> np.ndarray:
    """Each episode's accuracy in percent: [heads, tasks, episodes]."""
    found = outcomes(encoder, heads, split, protocol, self_training)
    return np.array([[outcome.accuracies for outcome in of_head] for of_head in found])


def outcomes(
    encoder: Bound,
    heads: Sequence[Bound],
    split: Split,
    protocol: Protocol,
    self_training: bool = False,
) -> list[list[Outcome]]:
    """For each head, that of each task.

    `self_training` applies to the first head; the others are its baselines.
    """
    per_class = protocol.images_per_class or split.counts
    semi_supervised = any(task.unlabeled for task in protocol.tasks)
    index = class_index(np.minimum(split.counts, per_class), protocol.labeled_fraction)
    resident_bytes = devices.resident_bytes(protocol.device_gb)
    # Recruiting reads plain tokens, so with unlabelled images `prepare` runs in the episode.
    preparing = [None if semi_supervised else head for head in heads]
    rows = split.first_rows(per_class)
    tables = inference.embed(
        encoder, preparing, split.images, rows, protocol.corruption, resident_bytes
    )
    found: list[list[Outcome]] = [[] for _ in heads]
    for h, head in enumerate(heads):
        features = Feed(tables.pop(0), resident_bytes)
        plan = protocol.episodes, protocol.seed, self_training and h == 0
        for task in protocol.tasks:
            if task.varies:
                found[h].append(uneven.outcome(head, features, index, *plan))
                continue
            tally, kept = Tally(index.counts, task.shots), []
            for episode, guess, shares in predictions(head, features, index, task, *plan):
                support, query, unlabeled = (part.T for part in task.unpack(episode.rows.T))
                tally.add(support, query, guess == episode.labels, unlabeled)
                kept += list(shares)
            found[h].append(tally.outcome()._replace(kept=float(np.mean(kept))))
    return found


def predictions(
    head: Bound,
    features: Feed,
    index: ClassIndex,
    task: Task,
    episodes: int,
    seed: int = 0,
    self_training: bool = False,
) -> Iterator[tuple[Episode, np.ndarray, np.ndarray]]:
    """Batches of episodes, with their predicted labels [E, Q] and shares of patches kept [E]."""
    batch, group = grouping(features, task, episodes, self_training)
    if isinstance(head.module, Learner) and devices.on_cpu():  # one episode is work enough
        batch, group = jax.device_count(), 1
    run = _predictor(head.module, task, self_training, group)
    variables = parallel.replicate(head.variables)
    stream = sampling.episodes(jax.random.PRNGKey(seed), index, task, batch)
    batches = itertools.islice(stream, math.ceil(episodes / batch))
    fed = features.map(lambda episode: (episode, features.rows(episode.rows)), batches)
    with progress(f"{task.ways}-way {task.shots}-shot", episodes, "episode") as bar:
        for episode, (guess, kept) in overlapped(run, variables, fed):
            count = min(batch, episodes)
            inference.check_numbers(head.module, guess[:count] >= 0)
            yield Episode(*(field[:count] for field in episode)), guess[:count], kept[:count]
            episodes -= count
            bar.update(count)


def grouping(
    features: Feed, task: Task, episodes: int, self_training: bool = False
) -> tuple[int, int]:
    """The episodes in one call, and in each of the groups that a device takes in turn.

    A CPU gets small groups, which stay in its cache. An accelerator gets one that fills it.
    """
    size = _episode_bytes(features.row_bytes, features.positions, task, self_training)
    most = parallel.share_size(min(episodes, sampling.BLOCK))
    if devices.on_cpu():
        group = int(np.clip(CPU_GROUP_BYTES // size, 1, most))
        groups = int(np.clip(CPU_CALL_BYTES // max(size, CPU_GROUP_BYTES), 1, most // group))
    else:
        groups, group = 1, int(np.clip(devices.working_bytes() // size, 1, most))
    return jax.device_count() * groups * group, group


def _episode_bytes(image_bytes: int, positions: int, task: Task, self_training: bool) -> int:
    queries = task.ways * task.queries
    slots = task.shots + queries * self_training
    gathered = (task.images + self_training * task.ways * queries) * image_bytes
    return gathered + queries * inference.pairwise_bytes((task.ways, slots, positions))


@functools.cache
def _predictor(head: Head, task: Task, self_training: bool, group: int) -> parallel.Mapped:
    def predict(variables: Variables, rows: Rows, index: Array) -> tuple[Array, Array]:
        tokens, query, unlabeled = (rows.replace(index=part).take() for part in task.unpack(index))
        support = Support.full(tokens)
        if task.unlabeled:
            bound = head.bind(variables)
            support, query = prepared(bound, support, unlabeled), bound.prepare(query)
        return inference.guesses(Bound(head, variables), support, query, self_training)

    def run(variables: Variables, rows: Rows) -> tuple[Array, Array]:
        together = group if group > 1 else None  # a batch of one would only slow the products
        episode = functools.partial(predict, variables, rows)
        return parallel.gather(lax.map(episode, rows.index, batch_size=together))

    return parallel.Mapped(run)
