"""What a loss term sees of a training step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax.data.sampling import Task
from fsl_jax.errors import UserError
from fsl_jax.model.building import Model
from fsl_jax.types import Scores, Support, Training, Weights

EPISODES = "episodes"  # the name of vmap's axis
SHUFFLE = 2**31 - 1  # folded into a step's key; episodes fold in their numbers

Metrics = dict[str, Array]


class Share(NamedTuple):
    """This device's part of a step's images, or of its episodes."""

    rows: Array  # [B], their places in the step
    real: Array | None  # [B], False on what only pads the share; None without padding
    total: int  # over all devices
    axes: tuple[str, ...]  # pmap's; none while a term is being initialised

    @classmethod
    def of(cls, total: int, axes: tuple[str, ...]) -> Share:
        devices = lax.psum(1, axes)
        size = -(-total // devices)
        rows = (lax.axis_index(axes) if axes else 0) * size + jnp.arange(size)
        return cls(rows.clip(max=total - 1), rows < total if total % devices else None, total, axes)

    def gather(self, values: Any) -> Any:
        """[B, ...] -> [total, ...]."""
        if self.axes:
            values = lax.all_gather(values, self.axes, tiled=True)
        return jax.tree.map(lambda x: x[: self.total], values)

    def mean(self, values: Array) -> Array:
        """[B] -> a number whose mean over the devices is the mean of all the real values."""
        return values.sum(where=self.real) * (lax.psum(1, self.axes) / self.total)


@dataclasses.dataclass(frozen=True)
class Teacher:
    """A model at inference, through which no gradient passes."""

    model: Model
    weights: Weights
    classes: tuple[str, ...] = ()  # that a finished run trained on
    same_classes: bool = True

    def encode(self, images: Array) -> Any:
        """[B, L, L, 3] -> tokens [B, P, C]."""
        return lax.stop_gradient(self.model.encoder.apply(self.weights["encoder"], images))

    def classify(self, tokens: Array) -> Any:
        """[..., C] -> logits over the training classes."""
        if not self.same_classes:
            raise UserError("The teacher trained on other classes, so only its `encode` is of use.")
        return lax.stop_gradient(self.model.classifier.apply(self.weights["classifier"], tokens))


class Episodes(NamedTuple):
    """The head's work on this device's E episodes."""

    share: Share
    labels: Array  # [E, Q], each query's place among its episode's classes
    classes: Array  # [E, Q], and its training class
    loss: Array  # [E], the head's own
    scores: Scores  # logits [E, Q, N]
    global_tokens: Array  # [E, Q, P, C], for the global classifier


class Batch:
    """One device's B images in one step, and the model that is being trained.

    Nothing is computed until a term asks for it, and `tokens` and `episodes` at most once.

    Attributes:
        images: Augmented, [B, L, L, 3] with values from 0 to 255.
        labels: Each image's training class, [B]. An unlabelled image has -1.
        key: The step's random key, which is the same on every device.
        keys: A random key for each image, [B].
        step: The number of steps taken before this one.
        training: The argument for a term's own `layers.BatchNorm`.
        share: Which of the step's images these are.
    """

    def __init__(
        self,
        model: Model,
        weights: Weights,
        view: Callable[[int], Array],
        labels: Array,
        share: Share,
        key: Array,
        training: Training,
    ) -> None:
        self._model, self._view, self.training = model, view, training
        self.weights = dict(weights)  # with the newest BatchNorm statistics
        self.images, self.labels, self.share = view(0), labels, share
        self.key, self.step = key, training.step
        self.keys = _fold_each(training.key, SHUFFLE)
        self.metrics: Metrics = {}
        self._passes = 0
        self._term: tuple[str, Teacher | None] = ("", None)

    def start_term(self, section: str, teacher: Teacher | None) -> None:
        """Called by the objective before each term, whose options stand under `section`."""
        self._term = section, teacher

    @property
    def teacher(self) -> Teacher:
        """The one that the running term's option `teacher` names."""
        section, teacher = self._term
        if teacher is None:
            raise UserError(f"Set --config.{section}.teacher to `average`, or to a finished run.")
        return teacher

    @functools.cached_property
    def tokens(self) -> Array:
        """The tokens of `images`: [B, P, C]."""
        return self.encode(self.images)

    def view(self, number: int) -> Array:
        """The same images under another draw of the augmentations, for each `number` from 1."""
        return self._view(number) if number else self.images

    def encode(self, images: Array, update_statistics: bool = True) -> Array:
        """[B, L, L, 3] -> tokens [B, P, C], by a pass of its own through the backbone.

        Args:
            images: One for each of the batch's, or several such sets one after the other.
            update_statistics: Whether BatchNorm's running statistics follow this pass. They cannot
                inside a transformation of the term's own, such as `jax.grad` or `lax.cond`.
        """
        copies, rest = divmod(len(images), len(self.labels))
        if rest or not copies:
            raise UserError(
                f"`batch.encode` takes the batch's {len(self.labels)} images, or a multiple of "
                f"that, not {len(images)}."
            )
        keys = [self._keys_of_pass(self._passes + copy) for copy in range(copies)]
        real = None if self.training.real is None else jnp.tile(self.training.real, copies)
        self._passes += copies
        tokens, statistics = self._model.encoder.apply(
            self.weights["encoder"],
            images,
            self.training.replace(key=jnp.concatenate(keys), real=real),
            rngs={"dropout": keys[0][0]},
            mutable="batch_stats",
        )
        if update_statistics:
            self.weights["encoder"] = {**self.weights["encoder"], **statistics}
        return tokens

    def _keys_of_pass(self, number: int) -> Array:
        return _fold_each(self.training.key, SHUFFLE - number) if number else self.training.key

    def classify(self, tokens: Array) -> Any:
        """[..., C] -> the global classifier's logits over the training classes."""
        return self._model.classifier.apply(self.weights["classifier"], tokens)

    def gather(self, values: Any) -> Any:
        """Arrays [B, ...] -> those of all the step's images, on whichever device they are."""
        return self.share.gather(values)

    def shuffled(self, values: Any) -> Any:
        """Arrays [B, ...] -> those of a random partner for each image, the same at every call."""
        order = jax.random.permutation(jax.random.fold_in(self.key, SHUFFLE), self.share.total)
        return jax.tree.map(lambda x: x[order[self.share.rows]], self.gather(values))

    def record(self, name: str, values: Array) -> None:
        """Add a number, or the mean of values [B], to the learning curves."""
        self.metrics[name] = self.mean(values)

    def mean(self, values: Array) -> Array:
        """The step's mean of a value for each image [B, ...]. A single number stays as it is."""
        values = jnp.asarray(values, jnp.float32)
        if not values.ndim:
            return values
        if len(values) != len(self.labels):
            raise UserError(
                f"A loss term gives one number, or one for each of the {len(self.labels)} images, "
                f"not an array of shape {values.shape}."
            )
        return self.share.mean(values.reshape(len(values), -1).mean(1))


class EpisodeBatch(Batch):
    """A batch of the episodic stage. Its images are episode after episode, as `Task.unpack` says.

    Devices divide the images, which is the heavy work, even when there is one episode. They then
    exchange the small tokens and divide the episodes.
    """

    def __init__(self, task: Task, query_labels: Array, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.task, self._query_labels = task, query_labels

    @functools.cached_property
    def episodes(self) -> Episodes:
        share = Share.of(len(self._query_labels), self.share.axes)
        tokens, classes = jax.tree.map(
            lambda x: x.reshape(share.total, -1, *x.shape[1:])[share.rows],
            self.gather((self.tokens, self.labels)),
        )
        labels, variables = self._query_labels[share.rows], self._model.bound_head(self.weights)[1]

        def episode(tokens: Array, labels: Array, number: Array, real: Any) -> Any:
            key = jax.random.fold_in(self.key, number)
            rngs = {"dropout": jax.random.fold_in(key, SHUFFLE)}
            head = self._model.head.bind(variables, rngs=rngs, mutable="batch_stats")
            support, query, unlabeled = self.task.unpack(tokens)
            loss, scores = head.loss(
                *head.prepare_episode(Support.full(support), query, unlabeled),
                labels,
                Training(key, real, self.step, axes=(EPISODES, *share.axes)),
            )
            statistics = {k: v for k, v in head.variables.items() if k == "batch_stats"}
            return (loss, scores, head.global_tokens(query, scores, labels)), statistics

        mapped = jax.vmap(episode, axis_name=EPISODES)
        (loss, scores, read), statistics = mapped(tokens, labels, share.rows, share.real)
        # These agree between episodes, unless the head uses Flax's BatchNorm in place of ours.
        self.weights["head"] = {**self.weights["head"], **jax.tree.map(_agreed, statistics)}
        self.metrics["accuracy"] = share.mean(100.0 * (scores.logits.argmax(-1) == labels).mean(1))
        return Episodes(share, labels, self.task.unpack(classes.T)[1].T, loss, scores, read)


def _fold_each(keys: Array, number: int) -> Array:
    return jax.vmap(lambda key: jax.random.fold_in(key, number))(keys)


def _agreed(statistic: Array) -> Array:
    """[E, ...] -> one value for all episodes. A counter stays a whole number."""
    return statistic.mean(0) if jnp.issubdtype(statistic.dtype, jnp.floating) else statistic[0]
