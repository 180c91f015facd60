"""A whole run: check, pre-train, train on episodes, and test."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from fsl_jax.config import checks, loading
from fsl_jax.config.settings import STAGES, Settings, section_of, stages
from fsl_jax.data import datasets
from fsl_jax.data.feed import Feed
from fsl_jax.data.settings import FEATURES
from fsl_jax.data.table import Dataset
from fsl_jax.errors import UserError
from fsl_jax.evaluation import assessment, results
from fsl_jax.evaluation.episodes import Protocol
from fsl_jax.experiment import notices, origins
from fsl_jax.experiment.sizes import check_sizes
from fsl_jax.experiment.stages import check_trainable, make_stage, started
from fsl_jax.model import building
from fsl_jax.model.network import Network
from fsl_jax.runtime import caches, devices
from fsl_jax.runtime.console import say
from fsl_jax.runtime.memory import reusing_freed_memory
from fsl_jax.training.loop import train
from fsl_jax.types import Weights
from fsl_jax.workdir.directory import Trained, Workdir, check_processes_agree, describe


@reusing_freed_memory()
@caches.compilation_cache()
def run(config: ConfigDict, path: str | Path) -> list[results.Row]:
    """Train and test, or resume the same run where it stopped.

    Args:
        config: From `config.loading.load`. The run fills in what it resolves, such as full paths.
        path: The run's directory, local or under gs://.

    Returns:
        A row of results.json for each of `eval.shots`.

    Example:
        rows = run(loading.load("configs/can.py", {"train.steps": 100}), "runs/mine")
    """
    began, workdir = time.monotonic(), Workdir(path)
    begun = any(map(workdir.has_checkpoints, stages(checks.settings(config))))
    source, stored = origins.find(config, workdir, begun), workdir.resume(config)
    dataset = open_data(config)
    settings = checks.settings(config)
    model = building.build(settings, len(dataset.training_classes))
    check_sizes(config, dataset)

    waiting, weights = _resumed(workdir, settings) if begun else (stages(settings), None)
    plan = [make_stage(name, settings, model, dataset) for name in waiting]
    # The first stage's checkpoint holds all of its weights, but not a teacher's.
    if weights is None and begun and (not source or waiting[0] in STAGES):
        weights = origins.random_weights(settings, model)  # which the checkpoint replaces
    elif weights is None:
        weights = origins.initial_weights(settings, model, dataset, source)
    check_trainable(settings, model, weights)
    origins.check_teacher(settings, dataset, source, waiting)
    teachers = [each for stage in plan for each in stage.objective.teachers.values()]
    description = describe(config, dataset) | notices.heritage(settings, source, teachers, stored)
    validity = notices.validity(Network(config, weights), settings, description, dataset)

    with workdir.claim(description):
        notices.announce(settings, dataset, workdir)
        if plan:
            validity.say()
        for stage in plan:
            stage, weights = started(stage, weights, settings, dataset.splits["val"])
            resident = devices.resident_bytes(settings.data.device_gb)
            images = Feed(stage.objective.split.images, resident)
            weights = train(stage, weights, images, workdir, description, settings.checkpoint_every)
            del images  # leave the device's memory to what follows
        network = Network(config, weights, dataset.training_classes)
        rows = assessment.assess(network, dataset, workdir, validity)
    say(f"This took {time.monotonic() - began:,.0f} s on {devices.describe()}.")
    if dataset.name == "glyphs":
        file = f"configs/{settings.method}.py"
        file = file if file in loading.shipped() else "configs/ssformers.py"
        say(
            "\nThis was a demonstration on built-in data. For a real benchmark:\n"
            f"  fsl-jax --config={file}:cifar_fs,small"
        )
    return rows


def retest(path: str | Path, overrides: Mapping[str, Any]) -> list[results.Row]:
    """Test a finished run again, with other episodes, other data or a head that needs no training.

    Args:
        path: The run's directory.
        overrides: Options under `eval`, `data`, `head` and `features`, and `precision`.

    Returns:
        The new rows, which also join those in its results.json.

    Example:
        rows = retest("runs/mine", {"eval.ways": 20, "head.name": "ridge"})
    """
    return retest_all(path, [overrides])


@reusing_freed_memory()
@caches.compilation_cache()
def retest_all(path: str | Path, tests: Sequence[Mapping[str, Any]]) -> list[results.Row]:
    """As `retest`, for several sets of overrides. All are checked before the first is tested."""
    workdir = Workdir(path)
    trained, writable = workdir.trained(), workdir.is_writable()
    checked = [_checked_test(trained, overrides) for overrides in tests]
    with workdir.lock() if writable else contextlib.nullcontext():
        rows = [
            row
            for network, dataset, validity in checked
            for row in assessment.assess(network, dataset, workdir if writable else None, validity)
        ]
    if len(tests) > 1:
        say(f"\n{results.by_dataset(rows)}")
    if not writable:
        say(f"{workdir} is read-only, so these results are not saved.")
    return rows


def _checked_test(
    trained: Trained, overrides: Mapping[str, Any]
) -> tuple[Network, Dataset, assessment.Validity]:
    network = trained.network.changed(overrides, also=("eval.", "data."))
    settings, as_trained = network.settings, trained.network.settings
    dataset = datasets.load_to_test(settings.data, as_trained.data, network.training_classes)
    if (split := dataset.splits[settings.eval.split]).name != settings.eval.split:
        raise UserError(
            f"All the classes of this data are tested, so it has no {settings.eval.split} split."
        )
    Protocol.for_test(settings).check(split)
    if (shape := settings.backbone.given_shape) and dataset.splits["test"].images.shape[
        1:
    ] != shape:
        raise UserError(
            f"The run is for features of the shape {shape}, and these have "
            f"{dataset.splits['test'].images.shape[1:]}. Test them in a run of their own."
        )
    check_processes_agree(describe(network.config, dataset))
    return network, dataset, notices.validity(network, as_trained, trained.about, dataset)


def open_data(config: ConfigDict) -> Dataset:
    """A run's dataset. The config takes on what only the files can tell."""
    data = checks.settings(config).data
    only_tests = not (config.pretrain.steps or config.train.steps) and config.eval.split == "test"
    dataset = datasets.load(data, to_test=data.test_all and only_tests)
    config.data.update(datasets.located(data))  # so that `eval` works from anywhere
    if data.name == FEATURES:
        config.backbone.given_shape = dataset.splits["test"].images.shape[1:]
    return dataset


def _resumed(workdir: Workdir, settings: Settings) -> tuple[list[str], Weights | None]:
    """The stages that have steps left, and the weights of the last one before them."""
    names = stages(settings)
    for done, name in reversed(list(enumerate(names, 1))):
        if checkpoint := workdir.finished(name, steps := getattr(settings, section_of(name)).steps):
            say(f"{name}: found step {steps:,} of {steps:,}")
            return names[done:], checkpoint.best
    return names, None
