"""The work of `fsl-jax embed`: images in, an .npz file of their features out."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fsl_jax.backbones import pretrained
from fsl_jax.classifier import storage
from fsl_jax.classifier.embedding import Embedder
from fsl_jax.config import checks, loading, recipes
from fsl_jax.data import datasets
from fsl_jax.data.readers import files, labelled, unused
from fsl_jax.data.readers.images import UnreadableImage, levels_of
from fsl_jax.data.readers.listing import UNSPLIT, Tree
from fsl_jax.data.settings import DATASETS, FEATURES
from fsl_jax.errors import UserError, check_choice, some
from fsl_jax.evaluation import inference
from fsl_jax.model.network import Network
from fsl_jax.runtime.console import say

MARK = b"written by fsl-jax embed"  # the archive's comment, which saving it again drops
OF_THE_SPLIT = ("split_seed", "resplit", "numbered_by_split")
MOST_BYTES = 16e9

Arrays = dict[str, Any]


def write(
    model: str | None, query: str, dataset: str, out: Path, overrides: Mapping[str, Any]
) -> None:
    of_data = {name: value for name, value in overrides.items() if name.startswith("data.")}
    of_model = {name: value for name, value in overrides.items() if name not in of_data}
    if dataset:
        check_choice("dataset", dataset, [name for name in DATASETS if name != FEATURES])
    if not _is_ours(out):
        storage.check_target(out, MARK)
    saver = {name: of_model.pop(name) for name in of_model.keys() & {"backbone.saved_by"}}
    network = storage.open_classifier(model or pretrained.DEFAULT, None, saver, dataset).network
    # No head is used, so take one that suits any features, and keep the model's own.
    kind = {"head.name": "protonet", "features.kind": network.settings.features.kind}
    network = network.changed(kind | of_model)
    if dataset:
        arrays = _of_dataset(network, dataset, of_data | {"data.path": query})
    else:
        arrays = _of_files(network, Path(query).expanduser(), of_data)
    if arrays["features"].shape[1] == 1:
        arrays["features"] = arrays["features"][:, 0]
    with storage.replacing(out) as partial:
        with partial.open("wb") as file:
            np.savez(file, **arrays)
        with zipfile.ZipFile(partial, "a") as archive:
            archive.comment = MARK
    say(f"Wrote {out}: features {arrays.pop('features').shape}, with {', '.join(arrays)}")


def _is_ours(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return archive.comment == MARK


def _of_dataset(network: Network, name: str, overrides: Mapping[str, Any]) -> Arrays:
    config = recipes.recipe("protonet", f"{name},small")
    if config.data.image_size > 32:  # the files may hold more pixels than the benchmarks use
        config.data.image_size = network.image_size
    if name == (own := network.config.data).name:
        config.data.update({option: own[option] for option in OF_THE_SPLIT})
    loading.override(config, overrides)
    dataset = datasets.load(checks.settings(config).data)
    splits = dataset.splits.values()
    _check_size(network, sum(len(split.images) for split in splits))
    for note in dataset.notes:
        say(note)
    held_out = {label for split in splits if split.name != "train" for label in split.classes}
    if seen := sorted(held_out.intersection(network.training_classes)):
        say(f"The model trained on val or test classes of these names: {some(seen)}.")
    tables = [inference.embed(network.encoder, [None], split.images)[0] for split in splits]
    return {
        "features": np.concatenate(tables),
        "labels": np.concatenate([np.repeat(split.classes, split.counts) for split in splits]),
        "split": np.repeat(list(dataset.splits), [len(split.images) for split in splits]),
    }


def _of_files(network: Network, query: Path, overrides: Mapping[str, Any]) -> Arrays:
    if others := overrides.keys() - {"data.labels", "data.skip_unreadable"}:
        raise UserError(f"--config.{min(others)} needs --dataset=NAME.")
    config = recipes.recipe("protonet", "folder")
    loading.override(config, overrides)
    columns = _listed(query, config.data.labels)
    sources = columns["paths"]
    _check_size(network, len(sources))
    features, faults = np.empty((len(sources), *network.token_shape), np.float32), {}
    for row, photo in enumerate(Embedder(network)(sources, levels_of(lambda: sources))):
        if isinstance(photo, UnreadableImage):
            faults[row] = f"{sources[row]} {photo.reason}"
        else:
            features[row] = photo.tokens
    if faults and (not config.data.skip_unreadable or len(faults) == len(sources)):
        raise UserError(
            f"{some(faults.values(), 50)}. Remove these, or set --config.data.skip_unreadable."
        )
    if faults:
        say(f"Skipped: {some(faults.values(), 50)}.")
    arrays = {"features": features} | columns
    return {name: np.delete(values, list(faults), 0) for name, values in arrays.items()}


def _listed(query: Path, labels: str) -> dict[str, list[str]]:
    """The images' `paths`, and their `labels` and `split` where the files give those."""
    if not query.exists():
        raise UserError(f"There is no photo or folder {query.resolve()}.")
    if not query.is_dir():
        return {"paths": [str(query.absolute())]}
    tree = Tree(query.absolute(), query.absolute())
    if not tree.with_images:
        raise UserError(
            f"{query.resolve()} holds no image files ({some(files.EXTENSIONS, 5)}). "
            "For a dataset in another form, add --dataset=NAME."
        )
    if not (found := labelled.find(tree, labels, "nested")):
        return {"paths": tree.images(tree.root)}
    listing = found.read()
    for note in (*listing.faults, *listing.notes, *unused.notes(tree, listing)):
        say(note)
    rows = [
        (str(path), name, split)
        for split, classes in listing.splits.items()
        for name in sorted(classes)
        for path in classes[name]
    ]
    names = ("paths", "labels", "split")[: 2 if UNSPLIT in listing.splits else 3]
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=False))


def _check_size(network: Network, count: int) -> None:
    if (size := 4 * count * np.prod(network.token_shape)) > MOST_BYTES:
        raise UserError(
            f"These features would take {size / 1e9:,.0f} GB, over {MOST_BYTES / 1e9:g}. "
            "Embed the images in parts, or set --config.features.kind=vector."
        )
