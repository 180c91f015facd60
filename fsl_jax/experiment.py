"""A whole run: check, pre-train, train on episodes, and test."""

import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from fsl_jax import heads, results, runtime, testing
from fsl_jax import model as models
from fsl_jax.backbones import pretrained
from fsl_jax.config import checks, loading, recipes
from fsl_jax.console import say
from fsl_jax.data import datasets
from fsl_jax.data.feed import Feed
from fsl_jax.data.sampling import Task
from fsl_jax.data.table import Dataset, Split
from fsl_jax.errors import UserError, some
from fsl_jax.evaluate import Protocol, evaluate
from fsl_jax.inference import Bound, with_training_mean
from fsl_jax.model import Model, shapes
from fsl_jax.objectives import Episodic, WholeClass
from fsl_jax.train import Stage, train
from fsl_jax.types import Weights
from fsl_jax.workdir import STAGES, Workdir, check_processes_agree, describe, stages

MOST_VALIDATION_WAYS = 100


def run(config: ConfigDict, path: str | Path) -> list[results.Row]:
    """Train and test in the directory `path`, resuming what it holds. Returns the new results."""
    started, workdir = time.monotonic(), Workdir(path)
    checks.check_options(config)
    config.backbone.architecture = models.published_architecture(config.backbone.name)
    workdir.check(config)
    dataset = datasets.load(config.data)
    if config.data.path and "://" not in config.data.path:  # so that `eval` works from anywhere
        config.data.path = str(Path(config.data.path).expanduser().resolve())
    model = models.build(config, len(dataset.splits["train"].classes))
    check_sizes(config, dataset)
    plan = [make_stage(name, config, model, dataset) for name in stages(config)]
    weights = initial_weights(config, model)
    _check_trainable(config, model, weights)

    description = describe(config, dataset)
    with workdir.claim(description):
        _announce(config, dataset, workdir)
        images = Feed(dataset.splits["train"].images, runtime.resident_bytes(config.data.device_gb))
        for stage in plan:
            weights = train(stage, weights, images, workdir, description, config.checkpoint_every)
        del images  # leave the device's memory to the test features
        rows = testing.run_test(config, model, weights, dataset, workdir, recipes.caveat(config))
    say(f"This took {time.monotonic() - started:,.0f} s on {runtime.describe_devices()}.")
    if config.data.name == "glyphs":
        file = f"configs/{config.method}.py"
        file = file if file in loading.shipped() else "configs/ssformers.py"
        say(
            "\nThis was a demonstration on built-in data. For a real benchmark:\n"
            f"  fsl-jax --config={file}:cifar_fs,small"
        )
    return rows


def retest(path: str | Path, overrides: Mapping[str, Any]) -> list[results.Row]:
    """Test a finished run again, with other episodes, other data or a parameter-free head."""
    workdir = Workdir(path)
    allowed = ("eval.", "data.", "head.", "features.", "precision")
    if fixed := [name for name in overrides if not name.startswith(allowed)]:
        loading.override(loading.from_stored(workdir.description()["config"]), overrides)
        raise UserError(
            f"{some(fixed)} was fixed by training. A finished run takes only options under eval, "
            "data, head and features."
        )
    config, weights, about = workdir.trained()
    trained_on, trained_head, caveat = config.data.name, config.head.name, recipes.caveat(config)
    if (name := overrides.get("data.name", trained_on)) != trained_on:
        # The recipe matters: one on pretrained weights stores its images larger.
        spec = f"{name},{config.recipe}" if config.recipe in recipes.RECIPES else name
        config.data = recipes.recipe(trained_head, spec).data
    if (head := overrides.get("head.name", trained_head)) != trained_head:
        models.suit_head(config, heads.find(head))
    loading.override(config, overrides)
    checks.check_options(config)
    model = models.build(config, len(about["training_classes"]))
    weights = weights | {"head": _head_variables(config, model, weights, trained_head)}
    dataset = datasets.load(config.data)
    if dataset.fingerprint != about["fingerprint"]:
        say(f"These are not the images that the run had when it trained on {trained_on}.")
        for note in dataset.notes:
            say(f"note: {note}")
    tested = dataset.splits[config.eval.split]
    _warn_of_seen_classes(tested, about, "the run")
    testing.check(dataset, tested.name, testing.protocol(config))
    check_processes_agree(describe(config, dataset))
    with workdir.lock():
        return testing.run_test(config, model, weights, dataset, workdir, caveat)


def check_sizes(config: ConfigDict, dataset: Dataset) -> None:
    """Refuse splits that are too small for the run, with options under which all of them fit."""
    trial, faults = config.copy_and_resolve_references(), list[checks.TooSmall]()
    while not faults or faults[-1].cure:  # each cure makes an episode smaller
        try:
            _check_each_split(trial, dataset)
            break
        except checks.TooSmall as fault:
            faults.append(fault)
            loading.override(trial, fault.cure)
    if faults:
        cure = {name: value for fault in faults for name, value in fault.cure.items()}
        advice = ". ".join(dict.fromkeys(fault.advice for fault in faults))
        raise checks.TooSmall(
            "\n".join(fault.cause for fault in faults),
            advice.replace(". Add ", " and "),
            cure if faults[-1].cure else {},
        )


def _check_each_split(config: ConfigDict, dataset: Dataset) -> None:
    testing.check(dataset, config.eval.split, testing.protocol(config))
    if any(config[name].steps and config[name].validations for name in STAGES):
        testing.check(dataset, "val", _validation(config))
    if (o := config.train).steps:
        task = Task(o.ways, o.shots, o.queries, o.unlabeled, o.distractors)
        checks.check_split(dataset.splits["train"], task, "train", config.data.labeled_fraction)


def _validation(config: ConfigDict) -> Protocol:
    test = testing.protocol(config)
    return Protocol(
        tuple(dataclasses.replace(task, dirichlet=0.0) for task in test.tasks),
        labeled_fraction=test.labeled_fraction,
        device_gb=config.data.device_gb,
        **config.validation,
    )


def make_stage(name: str, config: ConfigDict, model: Model, dataset: Dataset) -> Stage:
    options, split, val = config[name], dataset.splits["train"], dataset.splits["val"]
    fraction = config.data.labeled_fraction
    objective = (WholeClass if name == "pretrain" else Episodic)(model, options, split, fraction)
    protocol = _validation(config)
    if isinstance(objective, WholeClass):
        # There is no head yet: judge by 1-shot nearest neighbours among all validation classes.
        task = Task(min(len(val.classes), MOST_VALIDATION_WAYS), 1, config.eval.queries)
        protocol = dataclasses.replace(protocol, tasks=(task,))

    def validate(weights: Weights) -> float:
        head = testing.BASELINE if name == "pretrain" else Bound(model.head, weights["head"])
        encoder = Bound(objective.encoder, weights["encoder"])
        head = with_training_mean(encoder, head, split.images)
        return float(evaluate(encoder, [head], val, protocol).mean())

    key = jax.random.fold_in(jax.random.PRNGKey(config.seed), 1 + STAGES.index(name))
    return Stage(name, objective, validate, key)


def initial_weights(config: ConfigDict, model: Model) -> Weights:
    weights = jax.device_get(model.init(jax.random.PRNGKey(config.seed)))
    if source := config.backbone.from_run:
        other = Workdir(source).trained()
        if shapes(other.weights["encoder"]) != shapes(weights["encoder"]):
            theirs = other.config.backbone
            raise UserError(
                f"The backbone in {source} does not fit this run's. Set "
                f"--config.backbone.name={theirs.name} --config.backbone.widths='{theirs.widths}'."
            )
        weights["encoder"] = other.weights["encoder"]
        same_classes = other.config.data.name == config.data.name
        if same_classes and shapes(other.weights["classifier"]) == shapes(weights["classifier"]):
            weights["classifier"] = other.weights["classifier"]
    elif models.published_architecture(name := config.backbone.name):
        weights["encoder"] = pretrained.encoder_variables(name, model.encoder.backbone)
    return weights


def _check_trainable(config: ConfigDict, model: Model, weights: Weights) -> None:
    if model.head.transductive and config.train.steps:
        raise UserError(
            f"{config.head.name} is for test time, and has no episodic training. Set "
            "--config.train.steps=0, or put it on a finished run with `fsl-jax eval`."
        )
    if model.encoder.frozen and config.train.steps and "params" not in weights["head"]:
        raise UserError(
            f"There is nothing to train: the backbone is frozen and {config.head.name} has no "
            "parameters. Set --config.train.steps=0."
        )


def _head_variables(config: ConfigDict, model: Model, weights: Weights, trained_head: str) -> Any:
    needed = jax.eval_shape(model.init, jax.random.PRNGKey(0))["head"]
    if not needed:
        return {}
    if config.head.name != trained_head or shapes(needed) != shapes(weights["head"]):
        raise UserError(
            f"{config.head.name} with these options has parameters that this run did not train. "
            "Train them in a new run that starts from this one: --config.backbone.from_run=RUN."
        )
    return weights["head"]


def _announce(config: ConfigDict, dataset: Dataset, workdir: Workdir) -> None:
    sizes = ", ".join(
        f"{name} {len(split.classes):,} classes ({len(split.images):,} images)"
        for name, split in dataset.splits.items()
    )
    say(
        f"{config.method} on {dataset.name}, recipe {config.recipe}, {runtime.describe_devices()}\n"
        f"data: {sizes}\n"
        f"model: {config.backbone.name} at {config.features.size} pixels, "
        f"{config.features.kind} features\n"
        f"steps: {config.pretrain.steps:,} of pre-training, {config.train.steps:,} episodic\n"
        f"all options: {workdir.path / 'config.json'}"
    )
    for note in filter(None, (*dataset.notes, recipes.caveat(config))):
        say(f"note: {note}")
    if source := config.backbone.from_run:
        _warn_of_source(config, dataset, Workdir(source).description())
    elif not config.backbone.architecture and (
        config.backbone.frozen or not (config.pretrain.steps or config.train.steps)
    ):
        say(
            "Warning: nothing trains the backbone, so it keeps its random weights. "
            "Start it from a finished run with --config.backbone.from_run=RUN."
        )


def _warn_of_source(config: ConfigDict, dataset: Dataset, source: Mapping[str, Any]) -> None:
    """What `backbone.from_run` brings along that its weights' shapes do not show."""
    _warn_of_seen_classes(dataset.splits[config.eval.split], source, "the backbone")
    ours, theirs = loading.flatten(config), loading.flatten(source["config"])
    for name in ("backbone.pools", "features.size"):
        if ours[name] != theirs[name]:
            say(f"Warning: the backbone trained with {name}={theirs[name]}, not {ours[name]}.")


def _warn_of_seen_classes(tested: Split, about: Mapping[str, Any], who: str) -> None:
    seen = sorted(set(tested.classes) & set(about["training_classes"]))
    if seen and tested.name != "train":
        say(f"Warning: {who} trained on {len(seen)} classes of these names: {some(seen)}.")
