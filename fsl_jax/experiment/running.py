"""A whole run: check, pre-train, train on episodes, and test."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from fsl_jax.config import checks, loading, recipes
from fsl_jax.config.settings import stages
from fsl_jax.data import datasets
from fsl_jax.data.feed import Feed
from fsl_jax.evaluation import assessment, results
from fsl_jax.evaluation.episodes import Protocol
from fsl_jax.experiment import notices
from fsl_jax.experiment.sizes import check_sizes
from fsl_jax.experiment.stages import check_trainable, initial_weights, make_stage
from fsl_jax.model import building
from fsl_jax.model.network import Network
from fsl_jax.runtime import caches, devices
from fsl_jax.runtime.console import say
from fsl_jax.runtime.memory import reusing_freed_memory
from fsl_jax.training.loop import train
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
    data = checks.settings(config).data
    config.backbone.architecture = building.published_architecture(config.backbone.name)
    if stored := workdir.check(config):
        config.precision = stored.precision
    dataset = datasets.load(data)
    if data.path and "://" not in data.path:  # so that `eval` works from anywhere
        config.data.path = str(Path(data.path).expanduser().resolve())
    settings, training = checks.settings(config), dataset.splits["train"]
    model = building.build(settings, len(training.classes))
    check_sizes(config, dataset)
    plan = [make_stage(name, settings, model, dataset) for name in stages(settings)]
    weights = initial_weights(settings, model)
    check_trainable(settings, model, weights)

    description = describe(config, dataset)
    with workdir.claim(description):
        notices.announce(settings, dataset, workdir)
        for teacher in (each for stage in plan for each in stage.objective.teachers.values()):
            tested = dataset.splits[settings.eval.split]
            notices.warn_of_seen_classes(tested, teacher.classes, "a teacher")
        images = Feed(training.images, devices.resident_bytes(data.device_gb))
        for stage in plan:
            weights = train(stage, weights, images, workdir, description, settings.checkpoint_every)
        del images  # leave the device's memory to the test features
        network = Network(config, weights, training.classes)
        rows = assessment.assess(network, dataset, workdir, recipes.caveat(settings))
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
    dataset = datasets.load(settings.data)
    if dataset.fingerprint != trained.about["fingerprint"]:
        say(f"These are not the images that the run had when it trained on {as_trained.data.name}.")
        for note in dataset.notes:
            say(f"note: {note}")
    if settings.head.name != as_trained.head.name:
        notices.announce_untrained(settings)
    tested = dataset.splits[settings.eval.split]
    notices.warn_of_seen_classes(tested, network.training_classes, "the run")
    Protocol.for_test(settings).check(tested)
    check_processes_agree(describe(network.config, dataset))
    with workdir.lock():
        return assessment.assess(network, dataset, workdir, recipes.caveat(as_trained))
