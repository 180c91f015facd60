"""What a run starts from. Once it has a checkpoint, it needs that no more."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from fsl_jax.backbones import pretrained, torch_files
from fsl_jax.config import loading
from fsl_jax.config.settings import DISTILL, Settings
from fsl_jax.data.settings import DATASETS, DataSettings
from fsl_jax.data.table import Dataset
from fsl_jax.errors import UserError, some
from fsl_jax.model.building import Model, published_architecture, shapes
from fsl_jax.types import Variables, Weights
from fsl_jax.workdir.directory import Trained, Workdir


def find(config: ConfigDict, workdir: Workdir, begun: bool) -> Trained | None:
    """Fill in the backbone's architecture, and open the run that `backbone.from_run` names.

    That run may have moved or gone, but it may not have become another.
    """
    backbone, stored = config.backbone, workdir.owner() or {}
    try:
        backbone.architecture = published_architecture(backbone.name)
        source = _opened(config) if backbone.from_run else None
    except UserError:
        if not begun:
            raise
        began = loading.flatten(loading.from_stored(stored["config"]))
        given = ["backbone.architecture", *stored.get("origin_options", ())]
        loading.override(config, {name: began[name] for name in given})
        return None
    if source and stored.get("origin"):
        if stored["origin"] != digest(source):
            raise UserError(
                f"{workdir} holds a different run: it started from other weights than those now in "
                f"{backbone.from_run}. Choose another --workdir, or test it with `fsl-jax eval`."
            )
        backbone.from_run = stored["config"]["backbone"]["from_run"]
    return source


def _opened(config: ConfigDict) -> Trained:
    """Weights from PyTorch bring their form and their preprocessing, also through a run."""
    backbone = config.backbone
    if not torch_files.is_one(backbone.from_run):
        source = Workdir(backbone.from_run).trained()
        options = loading.handed_on(source.about)
    else:
        options, encoder, head, unused = loading.from_torch(config)
        saver = options["backbone.saved_by"]
        notes = [f"The weights are from {saver}'s code, which records no training classes."]
        notes += [f"These of the file's keys were not used: {', '.join(unused)}."] * bool(unused)
        about = {"training_classes": (), "origin_options": list(options), "file_notes": notes}
        theirs = config.copy_and_resolve_references()
        loading.override(theirs, options)
        source = Trained(theirs, {"encoder": encoder, "file_head": head}, about)
    if not backbone.mean:  # or else `loading.load` has set them, around the user's own
        loading.override(config, options)
    return source


def digest(source: Trained) -> str:
    weights = b"".join(leaf.tobytes() for leaf in jax.tree.leaves(source.weights["encoder"]))
    return hashlib.sha256(weights).hexdigest()[:16]


def random_weights(settings: Settings, model: Model) -> Weights:
    return jax.device_get(model.init(jax.random.PRNGKey(settings.seed)))


def initial_weights(
    settings: Settings, model: Model, dataset: Dataset, source: Trained | None = None
) -> Weights:
    weights = random_weights(settings, model)
    if source:
        if shapes(source.weights["encoder"]) != shapes(weights["encoder"]):
            theirs = source.config.backbone
            lacking = _paths(weights["encoder"]) - _paths(source.weights["encoder"])
            if lacking and theirs.name == settings.backbone.name:
                raise UserError(f"{settings.backbone.from_run} lacks {some(sorted(lacking), 4)}.")
            raise UserError(
                f"The backbone in {settings.backbone.from_run} does not fit this run's. Set "
                f"--config.backbone.name={theirs.name} --config.backbone.widths='{theirs.widths}'."
            )
        weights["encoder"] = source.weights["encoder"]
        if head := source.weights.get("file_head"):
            if shapes(head) != shapes(weights["head"]):
                raise UserError(
                    f"The head in {settings.backbone.from_run} does not fit this run's options "
                    "under `head` and `features`. Leave those as they are."
                )
            weights["head"] = head
        fits = shapes(source.weights.get("classifier")) == shapes(weights["classifier"])
        if fits and same_classes(source.about, settings.data, dataset):
            weights["classifier"] = source.weights["classifier"]
    elif pretrained.is_source(name := settings.backbone.name):
        weights["encoder"] = pretrained.encoder_variables(name, model.encoder.backbone)
    return weights


def check_teacher(
    settings: Settings, dataset: Dataset, source: Trained | None, waiting: Sequence[str]
) -> None:
    """A first generation that learns from `backbone.from_run` needs that run's classifier."""
    if not (settings.backbone.from_run and f"{DISTILL}1" in waiting):
        return
    if not (
        source
        and "classifier" in source.weights
        and same_classes(source.about, settings.data, dataset)
    ):
        raise UserError(
            f"pretrain.generations takes {settings.backbone.from_run} as its first teacher, which "
            "must be a run that trained on these classes."
        )


def _paths(variables: Variables) -> set[str]:
    return set(flatten_dict(variables, sep="."))


def same_classes(other: Mapping[str, Any], data: DataSettings, dataset: Dataset) -> bool:
    """Whether another run trained on these classes. Names such as 0 and 1 do not show that."""
    theirs = other["config"]["data"]
    same_place = theirs["path"] == data.path or DATASETS[data.name].benchmark
    same_names = tuple(other["training_classes"]) == dataset.splits["train"].classes
    return other["fingerprint"] == dataset.fingerprint or (
        same_names and same_place and theirs["name"] == data.name
    )
