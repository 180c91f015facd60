"""What a run starts from. Once it has a checkpoint, it needs that no more."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
from ml_collections import ConfigDict

from fsl_jax.backbones import pretrained
from fsl_jax.config.settings import Settings
from fsl_jax.data.settings import DATASETS, DataSettings
from fsl_jax.data.table import Dataset
from fsl_jax.errors import UserError
from fsl_jax.model.building import Model, published_architecture, shapes
from fsl_jax.types import Weights
from fsl_jax.workdir.directory import Trained, Workdir


def find(config: ConfigDict, workdir: Workdir, begun: bool) -> Trained | None:
    """Fill in the backbone's architecture, and open the run that `backbone.from_run` names.

    That run may have moved or gone, but it may not have become another.
    """
    backbone, stored = config.backbone, workdir.owner() or {}
    try:
        backbone.architecture = published_architecture(backbone.name)
        source = Workdir(backbone.from_run).trained() if backbone.from_run else None
    except UserError:
        if not begun:
            raise
        backbone.architecture = stored["config"]["backbone"]["architecture"]
        return None
    if source and stored.get("origin"):
        if stored["origin"] != digest(source):
            raise UserError(
                f"{workdir} holds a different run: it started from other weights than those now in "
                f"{backbone.from_run}. Choose another --workdir, or test it with `fsl-jax eval`."
            )
        backbone.from_run = stored["config"]["backbone"]["from_run"]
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
            raise UserError(
                f"The backbone in {settings.backbone.from_run} does not fit this run's. Set "
                f"--config.backbone.name={theirs.name} --config.backbone.widths='{theirs.widths}'."
            )
        weights["encoder"] = source.weights["encoder"]
        fits = shapes(source.weights["classifier"]) == shapes(weights["classifier"])
        if fits and same_classes(source.about, settings.data, dataset):
            weights["classifier"] = source.weights["classifier"]
    elif pretrained.is_source(name := settings.backbone.name):
        weights["encoder"] = pretrained.encoder_variables(name, model.encoder.backbone)
    return weights


def same_classes(other: Mapping[str, Any], data: DataSettings, dataset: Dataset) -> bool:
    """Whether another run trained on these classes. Names such as 0 and 1 do not show that."""
    theirs = other["config"]["data"]
    same_place = theirs["path"] == data.path or DATASETS[data.name].benchmark
    same_names = tuple(other["training_classes"]) == dataset.splits["train"].classes
    return other["fingerprint"] == dataset.fingerprint or (
        same_names and same_place and theirs["name"] == data.name
    )
