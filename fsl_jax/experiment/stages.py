"""Settings -> the stages of a run."""

import dataclasses

import jax
import numpy as np

from fsl_jax.config.settings import STAGES, Settings
from fsl_jax.data.sampling import Task
from fsl_jax.data.settings import DataSettings
from fsl_jax.data.table import Dataset
from fsl_jax.errors import UserError
from fsl_jax.evaluation.assessment import BASELINE
from fsl_jax.evaluation.episodes import Protocol, outcomes
from fsl_jax.evaluation.inference import with_training_mean
from fsl_jax.experiment import origins
from fsl_jax.model.building import Model
from fsl_jax.training.batch import Teacher
from fsl_jax.training.loop import Stage
from fsl_jax.training.objectives import Episodic, Objective, WholeClass
from fsl_jax.training.terms import AVERAGE
from fsl_jax.types import Bound, Weights
from fsl_jax.workdir import Workdir

MOST_VALIDATION_WAYS = 100


def make_stage(name: str, settings: Settings, model: Model, dataset: Dataset) -> Stage:
    split, val = dataset.splits["train"], dataset.splits["val"]
    kind = WholeClass if name == "pretrain" else Episodic
    objective: Objective = kind(
        model, getattr(settings, name), split, settings.data.labeled_fraction
    )
    if objective.options.steps:
        objective = _with_teachers(objective, settings.data, dataset)
    protocol = Protocol.for_validation(settings)
    if name == "pretrain":
        # There is no head yet: judge by 1-shot nearest neighbours among all validation classes.
        task = Task(min(len(val.classes), MOST_VALIDATION_WAYS), 1, settings.eval.queries)
        protocol = dataclasses.replace(protocol, tasks=(task,))

    def validate(weights: Weights) -> tuple[float, float]:
        head = BASELINE if name == "pretrain" else Bound(model.head, weights["head"])
        encoder = Bound(objective.model.encoder, weights["encoder"])
        head = with_training_mean(encoder, head, split.images)
        (of_tasks,) = outcomes(encoder, [head], val, protocol)
        accuracy, _, noise = np.mean([outcome.summary() for outcome in of_tasks], 0).tolist()
        return accuracy, noise * settings.validation.prefer_last

    key = jax.random.fold_in(jax.random.PRNGKey(settings.seed), 1 + STAGES.index(name))
    return Stage(name, objective, validate, key)


def check_trainable(settings: Settings, model: Model, weights: Weights) -> None:
    name, train = settings.head.name, settings.train
    if model.head.transductive and train.steps:
        raise UserError(
            f"{name} is for test time, and has no episodic training. Set "
            "--config.train.steps=0, or put it on a finished run with `fsl-jax eval`."
        )
    if model.encoder.frozen and train.steps and "params" not in weights["head"]:
        raise UserError(
            f"There is nothing to train: the backbone is frozen and {name} has no "
            "parameters. Set --config.train.steps=0."
        )


def _with_teachers(objective: Objective, data: DataSettings, dataset: Dataset) -> Objective:
    """Open the runs that its terms name. A mistake in a user's part shows here, before any work."""
    objective.augmentations  # noqa: B018 (it imports and checks them)
    teachers = {}
    for path in {term.teacher for term in objective.terms.values()} - {"", AVERAGE}:
        run = Workdir(path).trained()
        weights = {part: run.weights[part] for part in ("encoder", "classifier")}
        classes = (*run.about["training_classes"], *run.about.get("inherited_classes", ()))
        same = origins.same_classes(run.about, data, dataset)
        teachers[path] = Teacher(run.network.model, weights, classes, same)
    return dataclasses.replace(objective, teachers=teachers)
