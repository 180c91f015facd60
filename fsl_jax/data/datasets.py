"""Name and path -> a dataset. docs/data.md lists the forms that are recognised."""

import contextlib
import dataclasses
import importlib.metadata
import itertools
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from fsl_jax.data import cache, features, splitting
from fsl_jax.data.readers import (
    archives,
    arrays,
    download,
    folders,
    glyphs,
    labelled,
    lists,
    tfds,
    unused,
)
from fsl_jax.data.readers.files import EXTENSIONS, TABLES, count_unread
from fsl_jax.data.readers.index import Index
from fsl_jax.data.readers.listing import Found, Listing, Row, Tree, check_download, choose, tells
from fsl_jax.data.settings import DATASETS, FEATURES, DataSettings
from fsl_jax.data.table import Dataset
from fsl_jax.errors import UserError, some
from fsl_jax.runtime.console import say

TELLTALES = {  # in the path of a dataset that lies among others
    "cifar_fs": "cifarfs|cifar100",
    "fc100": "fc100|cifar100",
    "mini_imagenet": "mini",
    "tiered_imagenet": "tiered",
    "cub": "cub",
    "omniglot": "omniglot|imagesbackground|imagesevaluation",
}


def load(data: DataSettings, to_test: bool = False) -> Dataset:
    """The dataset that the options under `data` describe.

    With `to_test` nothing will train on it, so classes that come with no split are all tested.
    """
    if data.name == "glyphs":
        return _glyphs(data)
    if data.name == FEATURES:
        return features.load(data, to_test)
    path = _locate(data)
    to_test &= not DATASETS[data.name].benchmark
    identity = path, data.labels, data.split_seed, data.resplit, data.numbered_by_split, to_test
    entry = cache.Entry(data, identity)
    tree = Tree(path, entry.scratch) if path.is_dir() else None

    def read() -> Listing:
        found, files = _recognise(path, tree, data, entry.scratch)
        say(f"Decoding {found.form} from {path} into {entry.folder}")
        listing = found.read()
        listing.root = files.root
        try:
            if not listing.faults or data.skip_unreadable:
                splitting.assign(listing, data, to_test)
        except UserError as error:
            raise UserError(" ".join([str(error), *unused.notes(files, listing)])) from None
        listing.notes += unused.notes(files, listing)
        return listing

    table = _states(labelled.locate(data.labels, path), None) if data.labels else ()
    return entry.load(cache.digest(itertools.chain(_states(path, tree), table)), read)


def load_to_test(
    data: DataSettings, trained_on: DataSettings, training_classes: Sequence[str]
) -> Dataset:
    """The data on which to test a model. If it is what that trained on, it is split as it was."""
    if data.name == trained_on.name and located(data)["path"] == trained_on.path:
        return load(data, to_test=not training_classes)
    # How the run's own files were read says nothing about others.
    table = labelled.locate(data.labels, Path(data.path).expanduser())
    is_there = table.is_file() and table.is_relative_to(Path(data.path).expanduser())
    inherited = data.labels == trained_on.labels and not is_there
    other = dataclasses.replace(
        data,
        labels="" if inherited else data.labels,
        resplit=data.resplit and not trained_on.resplit,
    )
    try:
        dataset = load(other, to_test=True)
    except UserError:
        if not inherited or not table.is_file():
            raise
        dataset = load(data, to_test=True)  # the run's own files, which need its table
    classes = {name for split in dataset.splits.values() for name in split.classes}
    if set(training_classes) < classes and not DATASETS[data.name].benchmark:
        with contextlib.suppress(UserError):
            if (split := load(data)).splits["train"].classes == tuple(training_classes):
                return split
    return dataset


def located(data: DataSettings) -> dict[str, str]:
    """The options `path` and `labels`, as they hold from any current folder."""
    if not data.path or "://" in data.path:
        return {"path": data.path}
    path = Path(data.path).expanduser().resolve()
    table = labelled.locate(data.labels, path)
    is_file = data.labels not in labelled.FOLDER_CHOICES and table.is_file()
    labels = str(table).removeprefix(f"{path}/") if is_file else data.labels
    return {"path": str(path), "labels": labels}


def _glyphs(data: DataSettings) -> Dataset:
    if data.path:
        raise UserError(
            "data.path is set, but the dataset is the built-in `glyphs`. Name yours after the "
            "config, as in --config=configs/ssformers.py:folder or :cifar_fs."
        )

    def draw() -> Listing:
        return Listing(
            {
                split: {
                    name: [Row(name, images.__getitem__, i) for i in range(len(images))]
                    for name, images in classes.items()
                }
                for split, classes in glyphs.draw_glyphs().items()
            }
        )

    versions = [
        importlib.metadata.version(package) for package in ("matplotlib", "pillow", "numpy")
    ]
    entry = cache.Entry(data, versions)
    return entry.load(cache.digest([Path(glyphs.__file__).read_bytes()]), draw)


def _locate(data: DataSettings) -> Path:
    """The folder or archive that holds the dataset, after any download."""
    if not data.path:
        if data.name in splitting.CIFAR:
            return download.cifar_100()
        example = "~/tensorflow_datasets/NAME" if data.name == "tfds" else "DIR"
        raise UserError(
            f"The dataset `{data.name}` needs --config.data.path={example}. Only cifar_fs and "
            "fc100 are downloaded. docs/data.md lists the forms that are read."
        )
    if "://" in data.path:
        raise UserError(f"data.path must be on a disk. Copy or mount {data.path} on each machine.")
    path = Path(data.path).expanduser().resolve()
    if not path.exists():
        raise UserError(
            f"data.path is {path}, which does not exist. "
            "Say where the images are with --config.data.path=DIR."
        )
    if path.is_dir() or archives.SUFFIX.search(path.name):
        return path
    check_download(path)
    raise UserError(
        f"{path} is one file, and not a .zip or .tar. Set --config.data.path to the folder that "
        f"holds the whole dataset, such as {path.parent}."
    )


def _states(path: Path, tree: Tree | None) -> Iterator[object]:
    """What changes when a file does. Unlike mtime, ctime cannot be carried over by a copy."""
    for folder, names in (tree.files if tree else {path.parent: [path.name]}).items():
        for file in (f"{folder}/{name}" for name in names):
            try:
                state = os.stat(file)  # noqa: PTH116 (a Path for each file doubles the time)
                yield file, state.st_size, state.st_mtime_ns, state.st_ctime_ns
            except OSError:  # a broken link, which the decoder names
                yield file


def _recognise(
    path: Path, tree: Tree | None, data: DataSettings, scratch: Path
) -> tuple[Found, Tree]:
    """The dataset in `path` and its files, from its archives if it is not there unpacked."""
    if tree and (found := _find(tree, data)):
        return found, tree
    names = [path / name for name in tree.files[path]] if tree else [path]
    packed = {archives.SUFFIX.sub("", f.name): f for f in names if archives.SUFFIX.search(f.name)}
    standard = splitting.standard_classes(data.name)  # ILSVRC has an archive for each class
    telltale = TELLTALES.get(data.name, "")
    for stem in [s for s in packed if s in standard or tells(telltale, s)] or packed:
        archives.unpack(packed[stem], scratch / "unpacked" / stem)
    if packed:
        # A competition's tables lie beside its archives.
        for table in (file for file in names if file.name.lower().endswith(TABLES)):
            shutil.copy(table, scratch / "unpacked")
        if found := _find(unpacked := Tree(scratch / "unpacked", scratch), data):
            return found, unpacked
    held = sorted(child.name for child in path.iterdir()) if tree else ["an archive's files"]
    others = count_unread(itertools.chain(*tree.files.values())) if tree else []
    raise UserError(
        f"There is no dataset in {path}, which holds {some(held, 5) or 'nothing'}. Looked for: "
        f"a folder of images for each class ({some(EXTENSIONS, 5)}), images with a table of their "
        "classes, CIFAR-100, pickles or .npz files named by split, a prepared TFDS dataset, and "
        f"archives. {''.join(others)}".strip()
    )


def _find(tree: Tree, data: DataSettings) -> Found | None:
    """A dataset that is packed in a few files, or else image files and what labels them."""
    telltale, standard = TELLTALES.get(data.name, ""), splitting.standard_classes(data.name)
    finders = tfds.find_prepared, arrays.find_cifar, arrays.find_split_arrays
    if not data.labels and (packed := [found for find in finders for found in find(tree)]):
        rivals = (
            *lists.find_split_lists(Index(tree)),
            *folders.find_split_folders(tree, "", "nested"),
        )
        if (best := choose(tree, [*packed, *rivals], telltale)) in packed:
            return best
    return (
        labelled.find(tree, data.labels, "nested", telltale, standard) if tree.with_images else None
    )
