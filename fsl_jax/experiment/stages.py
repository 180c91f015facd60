"""Settings -> the stages of a run, and the weights that the first one starts from."""

import dataclasses

import jax

from fsl_jax.backbones import pretrained
from fsl_jax.config.settings import STAGES, Settings
from fsl_jax.data.sampling import Task
from fsl_jax.data.table import Dataset
from fsl_jax.errors import UserError
from fsl_jax.evaluation.assessment import BASELINE
from fsl_jax.evaluation.episodes import Protocol, evaluate
from fsl_jax.evaluation.inference import with_training_mean
from fsl_jax.model.building import Model, shapes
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
    objective = _with_teachers(objective) if objective.options.steps else objective
    protocol = Protocol.for_validation(settings)
    if name == "pretrain":
        # There is no head yet: judge by 1-shot nearest neighbours among all validation classes.
        task = Task(min(len(val.classes), MOST_VALIDATION_WAYS), 1, settings.eval.queries)
        protocol = dataclasses.replace(protocol, tasks=(task,))

    def validate(weights: Weights) -> float:
        head = BASELINE if name == "pretrain" else Bound(model.head, weights["head"])
        encoder = Bound(objective.model.encoder, weights["encoder"])
        head = with_training_mean(encoder, head, split.images)
        return float(evaluate(encoder, [head], val, protocol).mean())

    key = jax.random.fold_in(jax.random.PRNGKey(settings.seed), 1 + STAGES.index(name))
    return Stage(name, objective, validate, key)


def initial_weights(settings: Settings, model: Model) -> Weights:
    weights = jax.device_get(model.init(jax.random.PRNGKey(settings.seed)))
    if source := settings.backbone.from_run:
        other = Workdir(source).trained()
        if shapes(other.weights["encoder"]) != shapes(weights["encoder"]):
            theirs = other.config.backbone
            raise UserError(
                f"The backbone in {source} does not fit this run's. Set "
                f"--config.backbone.name={theirs.name} --config.backbone.widths='{theirs.widths}'."
            )
        weights["encoder"] = other.weights["encoder"]
        same_classes = other.config.data.name == settings.data.name
        if same_classes and shapes(other.weights["classifier"]) == shapes(weights["classifier"]):
            weights["classifier"] = other.weights["classifier"]
    elif pretrained.is_source(name := settings.backbone.name):
        weights["encoder"] = pretrained.encoder_variables(name, model.encoder.backbone)
    return weights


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


def _with_teachers(objective: Objective) -> Objective:
    """Open the runs that its terms name. A mistake in a user's part shows here, before any work."""
    objective.augmentations  # noqa: B018 (it imports and checks them)
    teachers = {}
    for path in {term.teacher for term in objective.terms.values()} - {"", AVERAGE}:
        network = Workdir(path).trained().network
        weights = {part: network.weights[part] for part in ("encoder", "classifier")}
        classes = network.training_classes
        teachers[path] = Teacher(
            network.model, weights, classes, classes == objective.split.classes
        )
    return dataclasses.replace(objective, teachers=teachers)
