"""Name and path -> a dataset. docs/data.md lists the forms that are recognised."""

import importlib.metadata
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fsl_jax.data import cache, splitting
from fsl_jax.data.readers import archives, arrays, download, folders, glyphs, lists, tfds
from fsl_jax.data.readers.images import EXTENSIONS
from fsl_jax.data.readers.listing import Found, Listing, Row, Tree, check_download
from fsl_jax.data.settings import DataSettings
from fsl_jax.data.table import Dataset
from fsl_jax.errors import UserError, some
from fsl_jax.runtime.console import say

TELLTALES = {  # in the path of a dataset that lies among others, with only letters and digits kept
    "cifar_fs": "cifarfs|cifar100",
    "fc100": "fc100|cifar100",
    "mini_imagenet": "mini",
    "tiered_imagenet": "tiered",
    "cub": "cub",
    "omniglot": "omniglot|imagesbackground|imagesevaluation",
}


def load(data: DataSettings) -> Dataset:
    """The dataset that the options under `data` describe."""
    if data.name == "glyphs":
        return _glyphs(data)
    path = _locate(data)
    identity = path, data.split_seed, data.resplit
    entry = cache.Entry(data.name, data.image_size, data.skip_unreadable, identity)
    tree = Tree(path, entry.scratch) if path.is_dir() else None

    def read() -> Listing:
        found = _recognise(path, tree, data.name, entry.scratch)
        say(f"Decoding {found.form} from {path} into {entry.folder}")
        try:
            listing = found.read()
        except UserError as error:  # name files in an archive as the archive does
            raise UserError(str(error).replace(f"{entry.scratch}/", "")) from error
        if not listing.faults or data.skip_unreadable:
            splitting.assign(listing, data.name, data.split_seed, data.resplit)
        return listing

    return entry.load(cache.digest(_states(path, tree)), read)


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
    entry = cache.Entry(data.name, data.image_size, False, versions)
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


def _recognise(path: Path, tree: Tree | None, dataset: str, scratch: Path) -> Found:
    """The dataset in `path`, from its archives if it is not there unpacked."""
    if tree and (found := _choose(tree, dataset)):
        return found
    names = [path / name for name in tree.files[path]] if tree else [path]
    packed = {archives.SUFFIX.sub("", f.name): f for f in names if archives.SUFFIX.search(f.name)}
    standard = splitting.standard_classes(dataset)  # ILSVRC has an archive for each class
    for stem in [s for s in packed if s in standard or _tells(dataset, s)] or packed:
        archives.unpack(packed[stem], scratch / "unpacked" / stem)
    if packed and (found := _choose(Tree(scratch / "unpacked", scratch), dataset)):
        return found
    held = sorted(child.name for child in path.iterdir()) if tree else ["an archive's files"]
    raise UserError(
        f"There is no dataset in {path}, which holds {some(held, 5) or 'nothing'}. Looked for: "
        f"a folder of images for each class ({some(EXTENSIONS, 5)}), images with CSV lists, "
        "CIFAR-100, pickles or .npz files named by split, a prepared TFDS dataset, and archives."
    )


def _tells(dataset: str, name: str) -> bool:
    words = TELLTALES.get(dataset)
    return bool(words and re.search(words, re.sub(r"[^a-z\d/]", "", name.lower())))


def _choose(tree: Tree, dataset: str) -> Found | None:
    """Of several, take the one named like the dataset, then the nearest, then the most explicit."""
    finders = (
        tfds.find_prepared,
        arrays.find_cifar,
        arrays.find_split_arrays,
        lists.find_split_lists,
        folders.find_split_folders,
    )
    finds = [(order, found) for order, find in enumerate(finders) for found in find(tree)]
    standard = splitting.standard_classes(dataset)
    if not finds:
        bare = list(folders.find_class_folders(tree, standard)) or lists.find_single_list(tree)
        finds = [(0, found) for found in bare]
    ranked: dict[tuple[bool, int, int], list[Found]] = {}
    for order, found in finds:
        place = found.place.relative_to(tree.root)
        depth = len(place.parts) - (found.place not in tree.files)
        rank = not _tells(dataset, place.as_posix()), depth, order
        ranked.setdefault(rank, []).append(found)
    if not ranked:
        return None
    best, *equals = ranked[min(ranked)]
    if equals:
        raise UserError(
            f"There are several datasets: {some(found.place for found in (best, *equals))}. "
            "Set --config.data.path to a folder that holds just one."
        )
    return best
