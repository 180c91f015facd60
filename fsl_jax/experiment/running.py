"""A whole run: check, pre-train, train on episodes, and test."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from fsl_jax.config import checks, loading
from fsl_jax.config.settings import Settings, stages
from fsl_jax.data import datasets
from fsl_jax.data.feed import Feed
from fsl_jax.evaluation import assessment, results
from fsl_jax.evaluation.episodes import Protocol
from fsl_jax.experiment import notices, origins
from fsl_jax.experiment.sizes import check_sizes
from fsl_jax.experiment.stages import check_trainable, make_stage
from fsl_jax.model import building
from fsl_jax.model.network import Network
from fsl_jax.runtime import caches, devices
from fsl_jax.runtime.console import say
from fsl_jax.runtime.memory import reusing_freed_memory
from fsl_jax.training.loop import train
from fsl_jax.types import Weights
from fsl_jax.workdir.directory import Workdir, check_processes_agree, describe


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
    started, workdir = time.monotonic(), Workdir(path)
    begun = any(map(workdir.has_checkpoints, stages(checks.settings(config))))
    source, stored = origins.find(config, workdir, begun), workdir.resume(config)
    data = checks.settings(config).data
    dataset = datasets.load(data)
    config.data.update(datasets.located(data))  # so that `eval` works from anywhere
    settings, training = checks.settings(config), dataset.splits["train"]
    model = building.build(settings, len(training.classes))
    check_sizes(config, dataset)

    waiting, weights = _resumed(workdir, settings) if begun else (stages(settings), None)
    plan = [make_stage(name, settings, model, dataset) for name in waiting]
    if weights is None and begun:
        weights = origins.random_weights(settings, model)  # which the checkpoint replaces
    elif weights is None:
        weights = origins.initial_weights(settings, model, dataset, source)
    check_trainable(settings, model, weights)
    teachers = [each for stage in plan for each in stage.objective.teachers.values()]
    description = describe(config, dataset) | notices.heritage(settings, source, teachers, stored)
    validity = notices.validity(Network(config, weights), settings, description, dataset)

    with workdir.claim(description):
        notices.announce(settings, dataset, workdir)
        if plan:
            validity.say()
            images = Feed(training.images, devices.resident_bytes(data.device_gb))
            for stage in plan:
                weights = train(
                    stage, weights, images, workdir, description, settings.checkpoint_every
                )
            del images  # leave the device's memory to the test features
        network = Network(config, weights, training.classes)
        rows = assessment.assess(network, dataset, workdir, validity)
    say(f"This took {time.monotonic() - started:,.0f} s on {devices.describe()}.")
    if data.name == "glyphs":
        file = f"configs/{settings.method}.py"
        file = file if file in loading.shipped() else "configs/ssformers.py"
        say(
            "\nThis was a demonstration on built-in data. For a real benchmark:\n"
            f"  fsl-jax --config={file}:cifar_fs,small"
        )
    return rows


@reusing_freed_memory()
@caches.compilation_cache()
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
    workdir = Workdir(path)
    trained = workdir.trained()
    network = trained.network.changed(overrides, also=("eval.", "data."))
    settings, as_trained = network.settings, trained.network.settings
    dataset = datasets.load_to_test(settings.data, as_trained.data, network.training_classes)
    Protocol.for_test(settings).check(dataset.splits[settings.eval.split])
    check_processes_agree(describe(network.config, dataset))
    validity = notices.validity(network, as_trained, trained.about, dataset)
    if not workdir.is_writable():
        rows = assessment.assess(network, dataset, None, validity)
        say(f"{workdir} is read-only, so these results are not saved.")
        return rows
    with workdir.lock():
        return assessment.assess(network, dataset, workdir, validity)


def _resumed(workdir: Workdir, settings: Settings) -> tuple[list[str], Weights | None]:
    """The stages that have steps left, and the weights of the last one before them."""
    names = stages(settings)
    for done, name in reversed(list(enumerate(names, 1))):
        if checkpoint := workdir.finished(name, steps := getattr(settings, name).steps):
            say(f"{name}: found step {steps:,} of {steps:,}")
            return names[done:], checkpoint.best
    return names, None
