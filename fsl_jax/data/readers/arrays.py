"""Datasets in pickles and arrays: CIFAR-100, and those of Ren, Gidaris, MetaOptNet and TADAM."""

import contextlib
import functools
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from fsl_jax.data.readers import archives, pickles
from fsl_jax.data.readers.listing import (
    UNSPLIT,
    Classes,
    Found,
    Listing,
    Row,
    Tree,
    check_download,
    group_rows,
    one_per_split,
    pool,
)
from fsl_jax.data.readers.names import SPLIT_NAMES
from fsl_jax.data.readers.pickles import text
from fsl_jax.errors import UserError, some

FILE_NAME = re.compile(
    rf"(?P<prefix>.*?)(?<![a-z])(train_phase_)?(?P<split>{'|'.join(SPLIT_NAMES)})"
    r"(?P<images>_images(_png)?)?(_labels)?\.(pkl|pickle|npz)"
)
NO_SPLITS = re.compile(r"train_phase_(val|test)|train_val|bookkeeping")  # more training images
IMAGE_KEYS = ("image_data", "data", "images", "features")
LABEL_KEYS = ("label_specific", "labels", "targets")
CIFAR_RECORD = 2 + 3 * 32 * 32  # coarse label, fine label, planes of pixels


def find_cifar(tree: Tree) -> Iterator[Found]:
    for folder, names in tree.files.items():
        if len({"meta", "train", "test"}.intersection(names)) > 1:
            yield Found(folder, "CIFAR-100", functools.partial(_cifar, folder, _cifar_python))
        elif {"train.bin", "test.bin"}.intersection(names):
            yield Found(folder, "CIFAR-100", functools.partial(_cifar, folder, _cifar_binary))


CifarParts = tuple[list[str], list[tuple[Path, np.ndarray, Any]]]  # names; file, planes, labels


def _cifar(folder: Path, read: Callable[[Path], CifarParts]) -> Listing:
    """CIFAR-FS and FC100 both pool CIFAR-100's two files."""
    parts = []
    with _expecting(folder, "CIFAR-100"):
        names, files = read(folder)
        for file, planes, labels in files:
            images = planes.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1)
            parts.append(group_rows(file, images.__getitem__, [names[i] for i in labels]))
    return Listing({UNSPLIT: pool(parts)})


def _cifar_python(folder: Path) -> CifarParts:
    names = [text(name) for name in pickles.load(folder / "meta")["fine_label_names"]]
    parts = {file: pickles.load(file) for file in (folder / "train", folder / "test")}
    return names, [(file, part["data"], part["fine_labels"]) for file, part in parts.items()]


def _cifar_binary(folder: Path) -> CifarParts:
    parts = []
    for file in (folder / "train.bin", folder / "test.bin"):
        check_download(file)
        if file.stat().st_size % CIFAR_RECORD:
            raise UserError(f"{file} is cut off, or is not CIFAR-100. Fetch it again.")
        records = np.fromfile(file, np.uint8).reshape(-1, CIFAR_RECORD)
        parts.append((file, records[:, 2:], records[:, 1]))
    return (folder / "fine_label_names.txt").read_text("utf-8-sig").split(), parts


def find_split_arrays(tree: Tree) -> Iterator[Found]:
    """A file's name gives its split. Its keys give its form, since forms share names."""
    sets: dict[Path, list[tuple[re.Match[str], Path]]] = {}
    for folder, names in tree.files.items():
        for name in names:
            if not name.lower().endswith(("pkl", "pickle", "npz")) or NO_SPLITS.search(name):
                continue
            if match := FILE_NAME.fullmatch(name.lower()):
                sets.setdefault(folder / f"{match['prefix']}*", []).append((match, folder / name))
    for place, files in sets.items():
        yield Found(place, "arrays", functools.partial(_read_splits, files, tree.scratch))


def _read_splits(files: list[tuple[re.Match[str], Path]], scratch: Path) -> Listing:
    @functools.lru_cache(1)  # tieredImageNet's images are opened a split at a time
    def separate_images(file: Path, count: int) -> Any:
        with _expecting(file, "images"):
            content = _open(file, scratch)
            images = _first(content, IMAGE_KEYS) if isinstance(content, dict) else content
            _check_images(file, images, count)
        # These arrays were decoded by OpenCV, as BGR. Ren's PNG files are ordinary ones.
        return images[..., ::-1] if file.suffix.lower() == ".npz" else images

    def fetch(file: Path, count: int, number: int) -> Any:
        image = separate_images(file, count)[number]
        return image if np.ndim(image) == 3 or isinstance(image, bytes) else bytes(image)

    labelled = one_per_split((SPLIT_NAMES[m["split"]], f) for m, f in files if not m["images"])
    apart: dict[str, Path] = {}
    for match, file in files:  # sorted, so an npz, which needs no memory, comes before a pickle
        check_download(file)
        if match["images"]:
            apart.setdefault(SPLIT_NAMES[match["split"]], file)
    if unlabelled := [file for split, file in apart.items() if split not in labelled]:
        raise UserError(f"The *_labels.pkl that belongs to {some(unlabelled)} is missing.")

    splits: dict[str, Classes] = {}
    for split, file in labelled.items():
        with _expecting(file, "images and labels"):
            content = _open(file, scratch)
            if "class_dict" in content:
                splits[split] = _by_class_dict(file, content)
                continue
            labels = _labels(content, split, {name for part in splits.values() for name in part})
            if split in apart:
                rows = functools.partial(fetch, apart[split], len(labels))
                splits[split] = group_rows(apart[split], rows, labels)
            else:
                _check_images(file, images := _first(content, IMAGE_KEYS), len(labels))
                splits[split] = group_rows(file, images.__getitem__, labels)
    numbers = {
        split: {name.removeprefix(f"{split} "): rows for name, rows in classes.items()}
        for split, classes in splits.items()
    }
    if len(splits) > 1 and len({frozenset(classes) for classes in numbers.values()}) == 1:
        return Listing(numbers)  # the very same numbers are likely the same classes
    return Listing(splits)


def _open(file: Path, scratch: Path) -> Any:
    if file.suffix.lower() != ".npz":
        return pickles.load(file)
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as npz:
        members = npz.infolist()
        if all(m.compress_type == zipfile.ZIP_STORED for m in members) and not npz.testzip():
            return {Path(m.filename).stem: _map(file, _data_offset(file, m)) for m in members}
    # Compressed, or damaged, which unpacking reports. The copy frees its disk space with its map.
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        archives.unpack(file, Path(folder))
        return {path.stem: _map(path, 0) for path in Path(folder).iterdir()}


def _data_offset(file: Path, member: zipfile.ZipInfo) -> int:
    """A member's header has 30 bytes, and ends with the lengths of two fields that follow it."""
    lengths = np.fromfile(file, "<u2", 2, offset=member.header_offset + 26)
    return member.header_offset + 30 + int(lengths.sum())


def _map(file: Path, offset: int) -> np.ndarray:
    """The .npy content at `offset`. Given an npz, `np.load` would read gigabytes into memory."""
    with file.open("rb") as npy:
        npy.seek(offset)
        first = npy_format.read_magic(npy) == (1, 0)
        read = npy_format.read_array_header_1_0 if first else npy_format.read_array_header_2_0
        shape, fortran, dtype = read(npy)
        if dtype.hasobject:
            raise ValueError("it has Python objects, which could run code")
        return np.asarray(np.memmap(npy, dtype, "r", npy.tell(), shape, "F" if fortran else "C"))


def _by_class_dict(file: Path, content: dict[str, Any]) -> Classes:
    images = _first(content, IMAGE_KEYS)
    _check_images(file, images, sum(map(len, content["class_dict"].values())))
    numbers, fetch = range(len(images)), images.__getitem__
    return {
        text(name): [Row(str(file), fetch, numbers[row]) for row in rows]
        for name, rows in content["class_dict"].items()
    }


def _labels(content: dict[str, Any], split: str, taken: set[str]) -> list[str]:
    values = np.asarray(_first(content, LABEL_KEYS))
    if values.dtype.kind in "SUO":
        return [text(value) for value in values]
    # Numbers may start again in each split, so alone they do not name a class.
    names = {int(number): f"{split} {int(number):05d}" for number in np.unique(values)}
    if "catname2label" in content:
        names |= {number: text(name) for name, number in content["catname2label"].items()}
    elif "label2catname" in content:
        names |= {number: text(name) for number, name in content["label2catname"].items()}
    elif "label_specific_str" in content:
        for number in names:  # descriptions, and ImageNet has two classes called "crane"
            name = text(content["label_specific_str"][number])
            names[number] = f"{name} ({names[number]})" if name in taken else name
            taken.add(name)
    return [names[int(number)] for number in values.reshape(len(values))]


def _first(content: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in content:
            return content[key]
    raise ValueError(f"it has the keys {some(content)}, and none of {some(keys)}")


def _check_images(file: Path, images: Any, count: int) -> None:
    if len(images) != count:
        raise UserError(f"{file} has {len(images):,} images for {count:,} labels.")
    if isinstance(images, np.ndarray) and (images.ndim != 4 or images.shape[3] not in (1, 3)):
        raise UserError(f"{file} has images of shape {images.shape}, not [N, height, width, 3].")


@contextlib.contextmanager
def _expecting(place: Path, what: str) -> Iterator[None]:
    """Other people's files can hold any structure under these names."""
    try:
        yield
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, FileNotFoundError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{place} does not hold {what} in a known form: {reason}.") from error
