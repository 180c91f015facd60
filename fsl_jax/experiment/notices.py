"""What a run tells its user: its plan, and all that bears on the validity of its results."""

from collections.abc import Mapping, Sequence
from typing import Any

from fsl_jax import heads, options
from fsl_jax.config import loading, recipes, sources
from fsl_jax.config.settings import Settings
from fsl_jax.data.settings import DATASETS
from fsl_jax.data.table import Dataset
from fsl_jax.errors import some
from fsl_jax.evaluation.assessment import Validity
from fsl_jax.evaluation.seeds import experiment_of
from fsl_jax.experiment import origins
from fsl_jax.model.network import Network
from fsl_jax.runtime import devices
from fsl_jax.runtime.console import say
from fsl_jax.training.batch import Teacher
from fsl_jax.workdir.directory import Trained, Workdir

CENTRED_ON_TEST = "The features are centred on the mean of the tested images."


def announce(settings: Settings, dataset: Dataset, workdir: Workdir) -> None:
    sizes = ", ".join(
        f"{name} {len(split.classes):,} classes ({len(split.images):,} images)"
        for name, split in dataset.splits.items()
        if name == split.name
    )
    model = f"{settings.backbone.name} at {settings.features.size} pixels"
    if shape := settings.backbone.given_shape:
        model = "{} x {} given".format(*shape)
    say(
        f"{settings.method} on {dataset.name}, recipe {settings.recipe}, {devices.describe()}\n"
        f"data: {sizes}\n"
        f"model: {model}, {settings.features.kind} features\n"
        f"steps: {settings.pretrain.steps:,} of pre-training, {settings.train.steps:,} episodic\n"
        f"all options: {workdir.path / 'config.json'}"
    )


def heritage(
    settings: Settings,
    source: Trained | None,
    teachers: Sequence[Teacher],
    stored: Mapping[str, Any],
) -> dict[str, Any]:
    """What the run owes to other runs. It keeps that in its description, as they may go."""
    classes = {name for teacher in teachers for name in teacher.classes}
    classes.update(stored.get("inherited_classes", ()))
    if not source:
        kept = {key: stored[key] for key in stored if key.startswith("origin")}
        return kept | {"inherited_classes": sorted(classes)}
    classes.update(source.classes_seen)
    theirs, digest = loading.flatten(source.config), origins.digest(source)
    ours = {
        "backbone.pools": settings.backbone.own.get("pools", settings.backbone.pools),
        "features.size": settings.features.size,
    }
    return {
        "origin": digest,
        "origin_experiment": experiment_of(source.about) if "config" in source.about else digest,
        "origin_notes": [
            f"The backbone trained with {name}={theirs[name]}, not {value}."
            for name, value in ours.items()
            if value != theirs[name]
        ]
        + source.about.get("file_notes", []),
        "origin_options": source.about.get("origin_options", []),
        "inherited_classes": sorted(classes),
    }


def validity(
    tested: Network, trained: Settings, about: Mapping[str, Any], dataset: Dataset
) -> Validity:
    """Of a test of a run that had the settings `trained`, and that `about` describes."""
    settings, backbone = tested.settings, trained.backbone
    split, flaws = dataset.splits[settings.eval.split], []
    for who, key in {
        "The run": "training_classes",
        "Its backbone or a teacher": "inherited_classes",
    }.items():
        if seen := sorted(set(split.classes).intersection(about.get(key, ()))):
            flaws.append(f"{who} trained on {len(seen):,} classes of these names: {some(seen)}.")
    if backbone.architecture and DATASETS[dataset.name].benchmark:
        flaws.append("Pretrained weights have seen many benchmark classes.")
    if edited := sources.edited(about.get("sources", {}), tested.config):
        flaws.append(f"The code of {some(edited)} has changed since the run trained.")

    notes = [*dataset.notes, *about.get("origin_notes", ())]
    if dataset.fingerprint != about["fingerprint"]:
        notes.append(
            f"These are not the images that the run had when it trained on {trained.data.name}."
        )
    in_episodes = trained.train.steps and trained.train.backbone_rate
    learns = not backbone.frozen and (trained.pretrain.steps or in_episodes)
    if not (learns or backbone.from_run or backbone.architecture or backbone.given_shape):
        notes.append(
            "Nothing trains the backbone, so it keeps its random weights. Start it from a "
            "finished run with --config.backbone.from_run=RUN."
        )
    name, usual = settings.head.name, options.defaults(heads.find(settings.head.name))
    others = [f"{k}={v}" for k, v in settings.head.options.items() if v != usual[k]]
    if name != trained.head.name and others:
        notes.append(f"This run did not train {name}, which is tested with {', '.join(others)}.")
    if dataset.splits["train"] is split and issubclass(heads.find(name), heads.CentredHead):
        notes.append(CENTRED_ON_TEST)
    caveat = recipes.caveat(trained)
    return Validity(
        [*notes, *flaws, *[caveat] * bool(caveat)], not (flaws or dataset.flawed), caveat
    )
