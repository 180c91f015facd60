"""What a run tells its user before it starts."""

from collections.abc import Mapping, Sequence
from typing import Any

from fsl_jax import heads, options
from fsl_jax.config import loading, recipes
from fsl_jax.config.settings import Settings
from fsl_jax.data.table import Dataset, Split
from fsl_jax.errors import some
from fsl_jax.runtime import devices
from fsl_jax.runtime.console import say
from fsl_jax.workdir import Workdir


def announce(settings: Settings, dataset: Dataset, workdir: Workdir) -> None:
    sizes = ", ".join(
        f"{name} {len(split.classes):,} classes ({len(split.images):,} images)"
        for name, split in dataset.splits.items()
    )
    say(
        f"{settings.method} on {dataset.name}, recipe {settings.recipe}, {devices.describe()}\n"
        f"data: {sizes}\n"
        f"model: {settings.backbone.name} at {settings.features.size} pixels, "
        f"{settings.features.kind} features\n"
        f"steps: {settings.pretrain.steps:,} of pre-training, {settings.train.steps:,} episodic\n"
        f"all options: {workdir.path / 'config.json'}"
    )
    for note in filter(None, (*dataset.notes, recipes.caveat(settings))):
        say(f"note: {note}")
    if source := settings.backbone.from_run:
        _warn_of_source(settings, dataset, Workdir(source).description())
    elif not settings.backbone.architecture and (
        settings.backbone.frozen or not (settings.pretrain.steps or settings.train.steps)
    ):
        say(
            "Warning: nothing trains the backbone, so it keeps its random weights. "
            "Start it from a finished run with --config.backbone.from_run=RUN."
        )


def announce_untrained(settings: Settings) -> None:
    """A head on another's run may depart from its defaults, which its name alone would hide."""
    name, usual = settings.head.name, options.defaults(heads.find(settings.head.name))
    if others := [f"{k}={v}" for k, v in settings.head.options.items() if v != usual[k]]:
        say(f"note: this run did not train {name}, which is tested with {', '.join(others)}.")


def _warn_of_source(settings: Settings, dataset: Dataset, source: Mapping[str, Any]) -> None:
    """What `backbone.from_run` brings along that its weights' shapes do not show."""
    tested = dataset.splits[settings.eval.split]
    warn_of_seen_classes(tested, source["training_classes"], "the backbone")
    theirs = loading.flatten(source["config"])
    ours = {
        "backbone.pools": settings.backbone.own.get("pools", settings.backbone.pools),
        "features.size": settings.features.size,
    }
    for name, value in ours.items():
        if value != theirs[name]:
            say(f"Warning: the backbone trained with {name}={theirs[name]}, not {value}.")


def warn_of_seen_classes(tested: Split, training_classes: Sequence[str], who: str) -> None:
    seen = sorted(set(tested.classes) & set(training_classes))
    if seen and tested.name != "train":
        say(f"Warning: {who} trained on {len(seen)} classes of these names: {some(seen)}.")
