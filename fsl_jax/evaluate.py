"""Cached features -> episodes -> accuracy and its interval."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from fsl_jax import inference, parallel, runtime
from fsl_jax.console import progress
from fsl_jax.data import sampling
from fsl_jax.data.feed import Feed, Rows
from fsl_jax.data.sampling import Episode, Task
from fsl_jax.data.table import ClassIndex, Split, class_index
from fsl_jax.heads import Head
from fsl_jax.inference import Bound
from fsl_jax.types import Support, Variables

CPU_GROUPS, CPU_GROUP_BYTES = 16, 2**22  # groups that stay in the cache ran twice as fast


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


def evaluate(
    encoder: Bound,
    heads: Sequence[Bound],
    split: Split,
    protocol: Protocol,
    self_training: bool = False,
) -> np.ndarray:
    """Each episode's accuracy in percent: [heads, tasks, episodes].

    `self_training` applies to the first head; the others are its baselines.
    """
    per_class = protocol.images_per_class or split.counts
    semi_supervised = any(task.unlabeled for task in protocol.tasks)
    index = class_index(np.minimum(split.counts, per_class), protocol.labeled_fraction)
    resident_bytes = runtime.resident_bytes(protocol.device_gb)
    # Recruiting reads plain tokens, so with unlabelled images `prepare` runs in the episode.
    prepared = [None if semi_supervised else head for head in heads]
    tables = inference.embed(
        encoder, prepared, split.images, split.head(per_class), protocol.corruption, resident_bytes
    )
    accuracies = np.empty((len(heads), len(protocol.tasks), protocol.episodes))
    for h, head in enumerate(heads):
        features = Feed(tables.pop(0), resident_bytes)
        for t, task in enumerate(protocol.tasks):
            batches = predictions(
                head,
                features,
                index,
                task,
                protocol.episodes,
                protocol.seed,
                self_training and h == 0,
            )
            hits = [(guess == episode.labels).mean(1) for episode, guess in batches]
            accuracies[h, t] = 100 * np.concatenate(hits)
    return accuracies


def predictions(
    head: Bound,
    features: Feed,
    index: ClassIndex,
    task: Task,
    episodes: int,
    seed: int = 0,
    self_training: bool = False,
) -> Iterator[tuple[Episode, np.ndarray]]:
    """Batches of episodes, each with its queries' predicted labels [E, Q]."""
    batch = episodes_per_call(features, task, episodes, self_training)
    together = min(_episodes_together(features, task, self_training), parallel.share_size(batch))
    run = _predictor(head.module, task, self_training, together)
    variables = parallel.replicate(head.variables)
    stream = sampling.episodes(jax.random.PRNGKey(seed), index, task, batch)
    batches = itertools.islice(stream, math.ceil(episodes / batch))
    fed = features.map(lambda episode: (episode, features.rows(episode.rows)), batches)
    dispatched = ((episode, run(variables, rows)) for episode, rows in fed)
    with progress(f"{task.ways}-way {task.shots}-shot", episodes, "episode") as bar:
        # Pairing keeps one call in flight while the host reads the one before it.
        for (episode, guess), _ in itertools.pairwise(itertools.chain(dispatched, [((), ())])):
            count = min(batch, episodes)
            yield Episode(*(field[:count] for field in episode)), np.asarray(guess)[:count]
            episodes -= count
            bar.update(count)


def episodes_per_call(
    features: Feed, task: Task, episodes: int, self_training: bool = False
) -> int:
    together = _episodes_together(features, task, self_training)
    in_turn = min(CPU_GROUPS, math.ceil(episodes / together)) if runtime.on_cpu() else 1
    return min(together * in_turn * jax.device_count(), episodes, sampling.BLOCK)


def _episodes_together(features: Feed, task: Task, self_training: bool) -> int:
    """How many episodes a device vmaps. A CPU takes several such groups in turn in one call."""
    queries = task.ways * task.queries
    slots = task.shots + queries * self_training
    gathered = (task.images + self_training * task.ways * queries) * math.prod(features.row_shape)
    pairwise = queries * inference.pairwise_bytes((task.ways, slots, features.row_shape[0]))
    episode_bytes = gathered * features.dtype.itemsize + pairwise
    return max(
        (CPU_GROUP_BYTES if runtime.on_cpu() else runtime.working_bytes()) // episode_bytes, 1
    )


@functools.cache
def _predictor(head: Head, task: Task, self_training: bool, together: int) -> Any:
    def predict(variables: Variables, table: Array, rows: Array) -> Array:
        tokens, query, unlabeled = (Rows(table, part).take() for part in task.unpack(rows))
        support = Support.full(tokens)
        if task.unlabeled:
            support, query = head.bind(variables).prepare_episode(support, query, unlabeled)
        scores = inference.score(Bound(head, variables), support, query, self_training)
        return scores.logits.argmax(-1)

    def run(variables: Variables, rows: Rows) -> Array:
        episode = functools.partial(predict, variables, rows.table)
        return parallel.gather(jax.lax.map(episode, rows.index, batch_size=together))

    return parallel.pmap(run)


def mean_and_interval(values: np.ndarray) -> tuple[float, float]:
    """The mean over episodes, and the half-width of its 95% interval."""
    spread = values.std(ddof=1) if len(values) > 1 else 0.0
    return float(values.mean()), float(1.96 * spread / math.sqrt(len(values)))
