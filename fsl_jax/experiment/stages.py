"""Settings -> the stages of a run."""

import dataclasses
import itertools

import jax
import numpy as np

from fsl_jax.config.settings import DISTILL, STAGES, Settings, TrainSettings, section_of
from fsl_jax.data.augment import Augment
from fsl_jax.data.sampling import Task
from fsl_jax.data.settings import DataSettings
from fsl_jax.data.table import Dataset, Split
from fsl_jax.errors import UserError
from fsl_jax.evaluation import inference
from fsl_jax.evaluation.assessment import BASELINE
from fsl_jax.evaluation.episodes import Protocol, outcomes
from fsl_jax.experiment import origins
from fsl_jax.heads import CentredHead
from fsl_jax.model.building import Model
from fsl_jax.model.encoder import Given
from fsl_jax.runtime import devices
from fsl_jax.runtime.console import say
from fsl_jax.training import step
from fsl_jax.training.batch import Teacher
from fsl_jax.training.loop import Stage, Validate
from fsl_jax.training.objectives import CachedEpisodic, Distilling, Episodic, Objective, WholeClass
from fsl_jax.training.terms import AVERAGE, FORMER
from fsl_jax.types import Bound, Weights
from fsl_jax.workdir import Workdir

MOST_VALIDATION_WAYS = 100


def make_stage(name: str, settings: Settings, model: Model, dataset: Dataset) -> Stage:
    kind = {"pretrain": WholeClass, "train": Episodic}.get(name, Distilling)
    options, split = getattr(settings, section_of(name)), dataset.splits["train"]
    objective = kind(model, options, split, settings.data.labeled_fraction)
    if options.steps:
        objective = _with_teachers(objective, settings.data, dataset)
    number = STAGES.index(name) if name in STAGES else 1 + int(name.removeprefix(DISTILL))
    key = jax.random.fold_in(jax.random.PRNGKey(settings.seed), 1 + number)
    return Stage(name, objective, _validation(objective, settings, dataset.splits["val"]), key)


def started(
    stage: Stage, weights: Weights, settings: Settings, val: Split
) -> tuple[Stage, Weights]:
    """The stage as it runs once the `weights` before it are known, and its own first ones."""
    objective = stage.objective
    if isinstance(objective, Distilling):
        teachers = {**objective.teachers, FORMER: Teacher(objective.model, weights)}
        objective = dataclasses.replace(objective, teachers=teachers)
        fresh = jax.device_get(objective.whole_model.init(stage.key))
        return dataclasses.replace(stage, objective=objective), fresh
    if _can_cache(objective):
        stage = _on_cached_features(stage, weights, settings, val)
    return stage, weights


def check_trainable(settings: Settings, model: Model, weights: Weights) -> None:
    name, train = settings.head.name, settings.train
    if train.steps and not model.head.trainable:
        raise UserError(
            f"{name} is for test time, and has no episodic training. Set "
            "--config.train.steps=0, or put it on a finished run with `fsl-jax eval`."
        )
    frozen = model.encoder.frozen or not (train.backbone_rate or train.global_weight or train.terms)
    if frozen and train.steps and "params" not in weights["head"]:
        raise UserError(
            f"There is nothing to train: the backbone is frozen and {name} has no "
            "parameters. Set --config.train.steps=0."
        )


def _validation(objective: Objective, settings: Settings, val: Split) -> Validate:
    protocol, model = Protocol.for_validation(settings), objective.model
    if pretraining := isinstance(objective, WholeClass):
        # There is no head yet: judge by 1-shot nearest neighbours among all validation classes.
        task = Task(min(len(val.classes), MOST_VALIDATION_WAYS), 1, settings.eval.queries)
        protocol = dataclasses.replace(protocol, tasks=(task,))

    def validate(weights: Weights) -> tuple[float, float]:
        head = BASELINE if pretraining else model.bound_head(weights)
        encoder = Bound(model.encoder, weights["encoder"])
        head = inference.with_training_mean(encoder, head, objective.split.images)
        (of_tasks,) = outcomes(encoder, [head], val, protocol)
        accuracy, _, noise = np.mean([outcome.summary() for outcome in of_tasks], 0).tolist()
        return accuracy, noise * settings.validation.prefer_last

    return validate


def _can_cache(objective: Objective) -> bool:
    """Whether a frozen backbone would see each image the same way every time, flips apart."""
    options, model = objective.options, objective.model
    return bool(
        isinstance(options, TrainSettings)
        and options.cache_features
        and options.steps
        and model.encoder.frozen
        and model.encoder.blocks != 0
        and not isinstance(model.encoder, Given)
        and not isinstance(model.head, CentredHead)
        and not (options.terms or options.augmentations)
        and options.augment == Augment(flip=options.augment.flip)
    )


def _on_cached_features(stage: Stage, weights: Weights, settings: Settings, val: Split) -> Stage:
    """Embed once each image that the stage will draw or validate on, and no other."""
    objective, resident = stage.objective, devices.resident_bytes(settings.data.device_gb)
    encoder = Bound(objective.model.encoder, weights["encoder"])

    def embedded(split: Split, rows: np.ndarray) -> np.ndarray:
        return inference.embed(encoder, [None], split.images, rows, resident_bytes=resident)[0]

    drawn = np.zeros(len(objective.split.images), bool)
    count = objective.options.steps * objective.options.accumulate
    for rows, _ in itertools.islice(step.draws(objective, stage.key, 0), count):
        drawn[rows] = True
    rows = np.flatnonzero(drawn).astype(np.int32)
    say(f"{stage.name}: embedding {len(rows):,} images once, without flips")
    split = dataclasses.replace(objective.split, images=embedded(objective.split, rows))
    given = Given(kind="map", shape=split.images.shape[1:])
    model = dataclasses.replace(objective.whole_model, encoder=given)
    cached = CachedEpisodic(model, objective.options, split, objective.labeled_fraction, {}, rows)
    if objective.options.validations:
        counts = np.minimum(val.counts, settings.validation.images_per_class or val.counts)
        val = dataclasses.replace(val, images=embedded(val, val.first_rows(counts)), counts=counts)
    return dataclasses.replace(stage, objective=cached, validate=_validation(cached, settings, val))


def _with_teachers(objective: Objective, data: DataSettings, dataset: Dataset) -> Objective:
    """Open the runs that its terms name. A mistake in a user's part shows here, before any work."""
    objective.augmentations  # noqa: B018 (it imports and checks them)
    teachers = {}
    for path in {term.teacher for term in objective.terms.values()} - {"", AVERAGE, FORMER}:
        run = Workdir(path).trained()
        weights = {part: run.weights[part] for part in ("encoder", "classifier")}
        same = origins.same_classes(run.about, data, dataset)
        teachers[path] = Teacher(run.network.model, weights, run.classes_seen, same)
    return dataclasses.replace(objective, teachers=teachers)
