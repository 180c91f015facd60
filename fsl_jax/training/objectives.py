"""What a stage trains on: how it draws a step's images, and the named terms of its loss."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fsl_jax import options
from fsl_jax.config.settings import Part, PretrainSettings, StageSettings, TrainSettings
from fsl_jax.data import sampling
from fsl_jax.data.table import Split
from fsl_jax.errors import UserError
from fsl_jax.model.building import Model
from fsl_jax.model.encoder import Given
from fsl_jax.runtime import precision
from fsl_jax.training.batch import Batch, EpisodeBatch, Metrics, Share, Teacher
from fsl_jax.training.terms import (
    AVERAGE,
    FORMER,
    DistillationLoss,
    GlobalLoss,
    JointLoss,
    MetricLoss,
    QueryGlobalLoss,
    RotationLoss,
    Term,
)
from fsl_jax.types import MODEL_PARTS, Training, Weights


class Labels(NamedTuple):
    classes: Any  # [images], the training class of each; -1 for an unlabelled one
    in_episode: Any = None  # [E, Q], each query's place among its episode's classes


Drawn = tuple[np.ndarray, Labels]  # the rows of a step's images, and their labels


@dataclasses.dataclass(frozen=True)
class Objective:
    stage: ClassVar[str]

    whole_model: Model
    options: StageSettings
    split: Split
    labeled_fraction: float = 1.0
    teachers: Mapping[str, Teacher] = dataclasses.field(default_factory=dict)  # runs, by path

    @property
    def model(self) -> Model:
        """The model, with the kind of tokens that this stage trains on."""
        return self.whole_model

    @property
    def images(self) -> int:
        """The number of images in a step."""
        raise NotImplementedError

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of the `Weights` that it trains."""
        encoder = () if self.model.encoder.frozen else ("encoder",)
        return (*encoder, *self._parts_after_encoder(), *self.terms)

    def draw(self, key: Array, first: int) -> Iterator[Drawn]:
        """The rows and labels of step `first`, and of each step after it."""
        raise NotImplementedError

    @functools.cached_property
    def terms(self) -> dict[str, Term]:
        """The terms whose weight is not 0, by name: the stage's own, then the user's."""
        terms = self._own_terms()
        for name, part in self.options.terms.items():
            section = self._section(name)
            if name in (*terms, *MODEL_PARTS):
                raise UserError(f"The name {section} is taken. Give your term another.")
            terms[name] = term = _built(part, section, Term)
            if term.teacher == AVERAGE and not self.options.average:
                raise UserError(
                    f"{section} reads a moving average of the weights, and the stage keeps none. "
                    f"Set --config.{self.stage}.average=0.99."
                )
        terms = {name: term for name, term in terms.items() if term.weight}
        if self.options.steps and not terms:
            raise UserError(f"Every term of the loss under {self.stage} has a weight of 0.")
        return terms

    @functools.cached_property
    def augmentations(self) -> list[Callable[[Array, Array], Array]]:
        """The user's augmentations, in the order of their names."""
        parts = sorted(self.options.augmentations.items())
        return [_built(part, f"{self.stage}.augmentations.{name}") for name, part in parts]

    def batch(
        self, weights: Weights, stored: Array, labels: Labels, key: Array, step: Any, axes: Any
    ) -> Batch:
        """This device's images as they are `stored`, augmented under the step's `key`."""
        share, encoder = Share.of(self.images, axes), self.model.encoder
        keys = jax.random.split(key, 1 + 2 * self.images)
        augment_keys, encoder_keys = (own[share.rows] for own in jnp.split(keys[1:], 2))

        def augmented(number: int, image: Array, key: Array) -> Array:
            if isinstance(encoder, Given):
                return image
            key = jax.random.fold_in(key, number) if number else key
            image = self.options.augment(image, key, encoder.input_size(len(image)))
            for i, augmentation in enumerate(self.augmentations, 1):
                image = augmentation(image, jax.random.fold_in(key, options.MANY - i))
            return image

        def view(number: int) -> Array:
            return jax.vmap(functools.partial(augmented, number))(stored, augment_keys)

        training = Training(encoder_keys, share.real, step, self.options.drop_rate, axes)
        classes = labels.classes[share.rows]
        return self._batch(labels)(self.model, weights, view, classes, share, keys[0], training)

    def loss(self, batch: Batch, teachers: Mapping[str, Weights]) -> Metrics:
        """The weighted sum as `loss`, and other curves. Each is right as a mean over devices.

        New BatchNorm statistics are left in `batch.weights`.
        """
        losses = {}
        for name, term in self._in_turn(batch, teachers):
            variables = batch.weights.get(name, {})
            value, statistics = term.apply(
                variables,
                batch,
                rngs={"dropout": _named(batch.keys[0], name)},
                mutable="batch_stats",
            )
            losses[name] = batch.mean(value)
            if statistics:
                batch.weights[name] = {**variables, **statistics}
        total = jnp.asarray(sum(self.terms[name].weight * loss for name, loss in losses.items()))
        each = {f"{name}_loss": loss for name, loss in losses.items() if len(losses) > 1}
        return batch.metrics | each | {"loss": total}

    def init_terms(self, weights: Weights, key: Array) -> Weights:
        """The first variables of the terms that have any."""
        if not any(term.has_variables for term in self.terms.values()):
            return {}

        def init(weights: Weights, teachers: Any, stored: Array, labels: Labels) -> Weights:
            batch, found = self.batch(weights, stored, labels, key, 0, ()), {}
            for name, term in self._in_turn(batch, teachers | {AVERAGE: weights}):
                if term.has_variables:
                    found[name] = dict(term.init(_named(key, name), batch))
            return {name: variables for name, variables in found.items() if variables}

        rows, labels = next(self.draw(key, 0))
        run = jax.jit(precision.exact(init))
        return run(weights, self.teacher_weights, self.split.images[rows], labels)

    @property
    def teacher_weights(self) -> dict[str, Weights]:
        return {name: teacher.weights for name, teacher in self.teachers.items()}

    def _in_turn(self, batch: Batch, teachers: Mapping[str, Weights]) -> Iterator[tuple[str, Term]]:
        """Let all terms transform the images. Then yield each, with its teacher in place."""
        for name, term in self.terms.items():
            batch.start_term(self._section(name), self._teacher(term, teachers))
            batch.images = term.transform(batch)
        for name, term in self.terms.items():
            batch.start_term(self._section(name), self._teacher(term, teachers))
            yield name, term

    def _section(self, term: str) -> str:
        return f"{self.stage}.terms.{term}"

    def _teacher(self, term: Term, weights: Mapping[str, Weights]) -> Teacher | None:
        """The term's teacher, set to give the same kind of tokens as this stage's encoder."""
        if not term.teacher:
            return None
        if term.teacher == AVERAGE:
            return Teacher(self.model, weights[AVERAGE])
        teacher, own = self.teachers[term.teacher], self.model.encoder
        encoder = teacher.model.whole_encoder.clone(
            kind=own.kind, grids=own.grids, patch_ratio=own.patch_ratio
        )
        model = dataclasses.replace(teacher.model, encoder=encoder)
        return dataclasses.replace(teacher, model=model, weights=weights[term.teacher])

    def _own_terms(self) -> dict[str, Term]:
        raise NotImplementedError

    def _parts_after_encoder(self) -> tuple[str, ...]:
        raise NotImplementedError

    def _batch(self, labels: Labels) -> Callable[..., Batch]:
        return Batch


class WholeClass(Objective):
    """Pre-training: classify whole images among all the training classes."""

    stage = "pretrain"
    options: PretrainSettings

    @property
    def model(self) -> Model:
        encoder = self.whole_model.whole_encoder.clone(
            kind="map" if self.options.dense else "vector"
        )
        return dataclasses.replace(self.whole_model, encoder=encoder)

    @functools.cached_property
    def rows(self) -> np.ndarray:
        return self.split.first_rows(self.split.index(self.labeled_fraction).labeled)

    @property
    def images(self) -> int:
        return min(self.options.batch, len(self.rows))

    def draw(self, key: Array, first: int) -> Iterator[Drawn]:
        classes = self.split.labels
        for rows in sampling.shuffled_batches(key, self.rows, self.images, first):
            yield rows, Labels(classes[rows])

    def _own_terms(self) -> dict[str, Term]:
        if self.options.joint_weight and self.options.rotation_weight:
            raise UserError(
                "pretrain.joint_weight predicts the rotation too. Set rotation_weight=0."
            )
        smoothing = self.options.label_smoothing
        return {
            "global": GlobalLoss(self.options.global_weight, smoothing=smoothing),
            "joint": JointLoss(self.options.joint_weight, smoothing=smoothing),
            "rotation": RotationLoss(self.options.rotation_weight),
        }

    def _parts_after_encoder(self) -> tuple[str, ...]:
        return ("classifier",)


class Distilling(WholeClass):
    """Pre-training anew, with the former generation as a teacher (Furlanello et al., 2018)."""

    def _own_terms(self) -> dict[str, Term]:
        share, temperature = self.options.distill_weight, self.options.distill_temperature
        terms = {k: v.clone(weight=(1 - share) * v.weight) for k, v in super()._own_terms().items()}
        return terms | {"distillation": DistillationLoss(share, FORMER, temperature)}


class Episodic(Objective):
    """The head's loss on episodes, and optionally the global classifier's on their queries."""

    stage = "train"
    options: TrainSettings

    @property
    def model(self) -> Model:
        """At a rate of 0 the backbone is frozen for this stage, with its BatchNorm statistics."""
        if self.options.backbone_rate:
            return self.whole_model
        encoder = self.whole_model.encoder.clone(frozen=True)
        return dataclasses.replace(self.whole_model, encoder=encoder)

    @property
    def images(self) -> int:
        return self.options.episodes_per_step * self.options.task.images

    def draw(self, key: Array, first: int) -> Iterator[Drawn]:
        count, task = self.options.episodes_per_step, self.options.task
        index, classes = self.split.index(self.labeled_fraction), self.split.labels
        labelled = np.arange(task.images) < task.ways * (task.shots + task.queries)
        for episode in sampling.episodes(key, index, task, count, first * count):
            known = np.where(labelled, classes[episode.rows], -1)
            yield episode.rows.ravel(), Labels(known.ravel(), episode.labels)

    def _own_terms(self) -> dict[str, Term]:
        weight, smoothing = self.options.global_weight, self.options.label_smoothing
        return {
            "metric": MetricLoss(self.options.metric_weight),
            "global": QueryGlobalLoss(weight, smoothing=smoothing),
        }

    def _parts_after_encoder(self) -> tuple[str, ...]:
        """Any term but the head's own may use the global classifier."""
        return ("head",) if set(self.terms) == {"metric"} else ("head", "classifier")

    def _batch(self, labels: Labels) -> Callable[..., Batch]:
        return functools.partial(EpisodeBatch, self.options.task, labels.in_episode)


@dataclasses.dataclass(frozen=True)
class CachedEpisodic(Episodic):
    """The same episodes, from a table of the tokens of just the images that they draw."""

    cached_rows: Any = None  # sorted, one for each row of `split.images`

    def draw(self, key: Array, first: int) -> Iterator[Drawn]:
        for rows, labels in super().draw(key, first):
            # Reading ahead may pass the last step, and draw images that are not in the table.
            places = np.searchsorted(self.cached_rows, rows).clip(max=len(self.cached_rows) - 1)
            yield places.astype(np.int32), labels


def _built(part: Part, section: str, base: type | None = None) -> Any:
    """An instance of the class that `part` names. A function is taken as it is."""
    options.check(kind := options.imported(part.name, base), part.options, section)
    return kind(**part.options) if isinstance(kind, type) else kind


def _named(key: Array, name: str) -> Array:
    return jax.random.fold_in(key, zlib.crc32(name.encode()))
