"""What the readers share: the files under `data.path`, and which image is in which class."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fsl_jax.data.readers.files import is_image, walk
from fsl_jax.data.readers.names import splits_among
from fsl_jax.errors import UserError, some

UNSPLIT = ""  # the key of classes that come with no split


class Row(NamedTuple):
    """An image inside a file that holds many."""

    file: str
    fetch: Callable[[int], Any]  # gives pixels or encoded bytes
    number: int

    def __str__(self) -> str:
        return f"image {self.number} of {self.file}"


Classes = dict[str, list[str | Row]]  # a str is the path of an image file


@dataclasses.dataclass
class Listing:
    splits: dict[str, Classes]
    notes: list[str] = dataclasses.field(default_factory=list)
    faults: list[str] = dataclasses.field(default_factory=list)  # images that cannot be had
    tables: list[Path] = dataclasses.field(default_factory=list)  # that gave labels or splits
    root: Path | None = None  # where the paths in notes start
    flawed: bool = False  # as `Dataset.flawed`


class Found(NamedTuple):
    """A dataset that a reader has recognised, and not read yet."""

    place: Path
    form: str
    read: Callable[[], Listing]


class Tree:
    """The files under `root`, listed once. `scratch` lasts until the images are decoded."""

    def __init__(self, root: Path, scratch: Path) -> None:
        self.root, self.scratch = root, scratch
        self.files: dict[Path, list[str]] = {}
        self.children: dict[Path, list[Path]] = {}
        for folder, names in walk(root):
            is_run = folder != root and "config.json" in names and (folder / ".lock").exists()
            if folder == root or (folder.parent in self.files and not is_run):
                self.files[folder], self.children[folder] = names, []
                if folder != root:
                    self.children[folder.parent].append(folder)

    def own_images(self, folder: Path) -> list[str]:
        return [f"{folder}/{name}" for name in self.files[folder] if is_image(name)]

    def images(self, folder: Path) -> list[str]:
        """The image files under a folder, at any depth."""
        return self.own_images(folder) + [i for c in self.children[folder] for i in self.images(c)]

    @functools.cached_property
    def with_images(self) -> set[Path]:
        """The folders that hold an image at some depth."""
        holding = set()
        for folder, names in reversed(self.files.items()):
            if folder in holding or any(map(is_image, names)):
                holding |= {folder, folder.parent}
        return holding

    @functools.cached_property
    def stems(self) -> set[str]:
        """The images' names, without their extensions."""
        names = (name for names in self.files.values() for name in filter(is_image, names))
        return {name.rpartition(".")[0] for name in names}

    def holding_images(self, folder: Path) -> list[Path]:
        return [child for child in self.children[folder] if child in self.with_images]

    @functools.cached_property
    def splits(self) -> dict[Path, str]:
        """The folders that are a split, with that split."""
        splits: dict[Path, str] = {}
        for folder in self.files:
            names = [child.name for child in self.holding_images(folder)]
            flat = [name for name in names if not self.holding_images(folder / name)]
            splits |= {folder / name: split for name, split in splits_among(names, flat).items()}
        return splits

    def split_above(self, path: Path) -> str:
        """The split of the nearest such folder that holds `path`."""
        return next((self.splits[above] for above in path.parents if above in self.splits), UNSPLIT)

    def name(self, path: Path | str) -> str:
        """As notes call a file. They are saved with results, so the path starts at the root."""
        return str(path).removeprefix(f"{self.root}/")


def tells(telltale: str, name: str) -> bool:
    """Whether a path has a dataset's `telltale` pattern, with only its letters and digits kept."""
    return bool(telltale and re.search(telltale, re.sub(r"[^a-z\d/]", "", name.lower())))


def choose(tree: Tree, finds: Iterable[Found], telltale: str) -> Found | None:
    """Take the one named like the dataset, then the nearest, then the form that comes first."""
    ranked: dict[tuple[bool, int, int], list[Found]] = {}
    forms: dict[str, int] = {}
    for found in finds:
        place = found.place.relative_to(tree.root)
        depth = len(place.parts) - (found.place not in tree.files)
        order = forms.setdefault(found.form, len(forms))
        ranked.setdefault((not tells(telltale, place.as_posix()), depth, order), []).append(found)
    if not ranked:
        return None
    best, *equals = ranked[min(ranked)]
    if equals:
        raise UserError(
            f"There are several datasets: {some(found.place for found in (best, *equals))}. "
            "Give a folder that holds just one."
        )
    return best


def one_per_split(pairs: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    chosen: dict[str, Path] = {}
    for split, path in pairs:
        if chosen.setdefault(split, path) != path:
            raise UserError(f"Both {chosen[split]} and {path} are the {split} split. Remove one.")
    return chosen


def group_rows(file: Path, fetch: Callable[[int], Any], labels: Sequence[str]) -> Classes:
    classes: Classes = {}
    name = str(file)
    for number, label in enumerate(labels):
        classes.setdefault(label, []).append(Row(name, fetch, number))
    return classes


def pool(parts: Iterable[Classes]) -> Classes:
    classes: Classes = {}
    for part in parts:
        for name, images in part.items():
            classes.setdefault(name, []).extend(images)
    return classes


def check_download(path: Path) -> None:
    """Recognise what a failed download leaves under the name of a data file."""
    with path.open("rb") as file:
        start = file.read(256).lstrip(b"\xef\xbb\xbf \t\r\n")
    if start.startswith(b"<"):
        raise UserError(f"{path} is a web page: its download failed. Fetch it again in a browser.")
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if not path.stat().st_size:
        raise UserError(f"{path} is empty.")
