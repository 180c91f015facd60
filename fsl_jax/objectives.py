"""What the two stages differ in: their batches and their losses.

A loss is this device's part of the step's mean loss, so that the parts sum to it.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from ml_collections import ConfigDict

from fsl_jax import parallel
from fsl_jax.data import sampling
from fsl_jax.data.augment import quarter_turns
from fsl_jax.data.sampling import Task
from fsl_jax.data.table import Split
from fsl_jax.features import Encoder
from fsl_jax.model import ROTATION_CLASSIFIER, Model
from fsl_jax.types import Support, Training, Weights

EPISODES = "episodes"  # the name of vmap's axis

Metrics = dict[str, Array]
Batch = tuple[np.ndarray, Any]  # the rows of the step's images, and their labels


@dataclasses.dataclass(frozen=True)
class Objective:
    model: Model
    options: ConfigDict  # `config.pretrain` or `config.train`
    split: Split
    labeled_fraction: float = 1.0

    @property
    def encoder(self) -> Encoder:
        return self.model.encoder

    @property
    def images(self) -> int:
        """In one step."""
        raise NotImplementedError

    @property
    def parts(self) -> tuple[str, ...]:
        """Those of `Weights` that it trains, beside the encoder."""
        raise NotImplementedError

    def batches(self, key: Array, first: int) -> Iterator[Batch]:
        raise NotImplementedError

    def loss(
        self, weights: Weights, images: Array, labels: Any, training: Training, key: Array
    ) -> tuple[Metrics, Weights]:
        """This device's images -> its part of the metrics, and the new BatchNorm statistics."""
        raise NotImplementedError

    def _encode(self, weights: Weights, images: Array, training: Training) -> tuple[Any, Any]:
        return self.encoder.apply(weights["encoder"], images, training, mutable="batch_stats")

    def _global_loss(self, weights: Weights, tokens: Array, classes: Array) -> tuple[Array, Array]:
        """Tokens [B, P, C] -> each image's loss over its positions [B], and its logits."""
        logits: Any = self.model.classifier.apply(weights["classifier"], tokens)
        targets = jax.nn.one_hot(classes[:, None], logits.shape[-1])
        targets = optax.smooth_labels(targets, self.options.label_smoothing)
        return optax.softmax_cross_entropy(logits, targets).mean(1), logits.mean(1)


class WholeClass(Objective):
    """Pre-training: classify whole images among all the training classes."""

    @property
    def encoder(self) -> Encoder:
        return self.model.encoder.clone(kind="map" if self.options.dense else "vector")

    @property
    def rows(self) -> np.ndarray:
        return self.split.head(self.split.index(self.labeled_fraction).labeled)

    @property
    def images(self) -> int:
        return min(self.options.batch, len(self.rows))

    @property
    def parts(self) -> tuple[str, ...]:
        return ("classifier", "rotation") if self.options.rotation_weight else ("classifier",)

    def batches(self, key: Array, first: int) -> Iterator[Batch]:
        labels = self.split.labels
        for rows in sampling.shuffled_batches(key, self.rows, self.images, first):
            yield rows, labels[rows]

    def loss(
        self, weights: Weights, images: Array, labels: Any, training: Training, key: Array
    ) -> tuple[Metrics, Weights]:
        mine, real = parallel.my_share(self.images)
        labels = labels[mine]
        if self.options.rotation_weight:
            # Half of the images stay upright, as all of the test images will be.
            chances = jnp.array([3, 1, 1, 1]) / 6
            turns = jax.random.choice(key, 4, (self.images,), p=chances)[mine]
            images = jax.vmap(quarter_turns)(images, turns)
        tokens, statistics = self._encode(weights, images, training)
        loss, logits = self._global_loss(weights, tokens, labels)
        if self.options.rotation_weight:
            guess: Any = ROTATION_CLASSIFIER.apply(weights["rotation"], tokens.mean(1))
            rotation_loss = optax.softmax_cross_entropy_with_integer_labels(guess, turns)
            loss += self.options.rotation_weight * rotation_loss
        metrics = {"loss": loss, "accuracy": 100.0 * (logits.argmax(-1) == labels)}
        return _part_of_mean(metrics, real, self.images), {"encoder": statistics}


class Episodic(Objective):
    """The head's loss on episodes, and optionally the global classifier's on their queries."""

    @property
    def task(self) -> Task:
        o = self.options
        return Task(o.ways, o.shots, o.queries, o.unlabeled, o.distractors)

    @property
    def images(self) -> int:
        return self.options.episodes_per_step * self.task.images

    @property
    def parts(self) -> tuple[str, ...]:
        return ("head", "classifier") if self.options.global_weight else ("head",)

    def batches(self, key: Array, first: int) -> Iterator[Batch]:
        count, index = self.options.episodes_per_step, self.split.index(self.labeled_fraction)
        for episode in sampling.episodes(key, index, self.task, count, first * count):
            yield episode.rows.ravel(), (episode.labels, episode.classes)

    def loss(
        self, weights: Weights, images: Array, labels: Any, training: Training, key: Array
    ) -> tuple[Metrics, Weights]:
        # Devices divide the images, which is the heavy work, even when there is one episode.
        # They then exchange the small tokens and divide the episodes.
        tokens, statistics = self._encode(weights, images, training)
        count = self.options.episodes_per_step
        tokens = parallel.gather(tokens)[: self.images].reshape(count, -1, *tokens.shape[1:])
        mine, real = parallel.my_share(count)
        keys = jax.vmap(lambda episode: jax.random.fold_in(key, episode))(mine)
        metrics, head_statistics = self.episode_losses(
            weights, tokens[mine], labels[0][mine], labels[1][mine], keys, real, training.axes
        )
        return _part_of_mean(metrics, real, count), {"encoder": statistics, "head": head_statistics}

    def episode_losses(
        self,
        weights: Weights,
        tokens: Array,  # [E, images, P, C]
        labels: Array,  # [E, Q]
        classes: Array,  # [E, N]
        keys: Array,  # [E]
        real: Array | None = None,  # [E]
        axes: tuple[str, ...] = (),
    ) -> tuple[Metrics, Any]:
        """Each episode's metrics [E], and the head's BatchNorm statistics over all of them."""

        def episode(tokens: Array, labels: Array, classes: Array, key: Array, real: Any) -> Any:
            head = self.model.head.bind(weights["head"], mutable="batch_stats")
            support, query, unlabeled = self.task.unpack(tokens)
            prepared = head.prepare_episode(Support.full(support), query, unlabeled)
            loss, scores = head.loss(*prepared, labels, Training(key, real, axes=(EPISODES, *axes)))
            metrics = {
                "loss": self.options.metric_weight * loss,
                "accuracy": 100.0 * (scores.logits.argmax(-1) == labels).mean(),
            }
            if self.options.global_weight:
                read = head.global_tokens(query, scores, labels)
                global_loss = self._global_loss(weights, read, classes[labels])[0].mean()
                metrics["loss"] += self.options.global_weight * global_loss
                metrics |= {"metric_loss": loss, "global_loss": global_loss}
            return metrics, {k: v for k, v in head.variables.items() if k == "batch_stats"}

        mapped = jax.vmap(episode, out_axes=(0, None), axis_name=EPISODES)
        return mapped(tokens, labels, classes, keys, real)


def _part_of_mean(metrics: Metrics, real: Array | None, count: int) -> Metrics:
    return {name: values.sum(where=real) / count for name, values in metrics.items()}
