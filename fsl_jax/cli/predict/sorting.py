"""`--sort-into`: copies of the photos, or links to them, in a folder per label."""

import collections
import filecmp
import itertools
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from fsl_jax.data.readers import files
from fsl_jax.errors import UserError, naming

UNSAFE = re.compile(r'[<>:"\\|?*\x00-\x1f]|^[. ]|[. ]$')  # on some disks, or hidden, or `..`
MOST_NAME_BYTES = 240


def check_target(root: Path, support: Sequence[Path]) -> None:
    for folder in support:
        if root.resolve().is_relative_to(folder.resolve()):
            raise UserError(
                f"Guesses that are sorted into {root} would pass for examples of {folder}. "
                "Choose a folder outside it."
            )
    there = next(path for path in (root, *root.absolute().parents) if path.exists())
    if not (there.is_dir() and os.access(there, os.W_OK)):
        raise UserError(f"{there.resolve()} is no folder that can be written to.")


class Sorter:
    """It never moves or replaces a file.

    A photo that lies in one of the folders already stays there, as a person may have moved it.
    """

    def __init__(self, root: Path, names: Mapping[str, str], link: bool) -> None:
        """`names` are those of the labels' folders."""
        self.folders = {label: _folder(root, name) for label, name in names.items()}
        self._link, self._earlier = link, collections.defaultdict(list)
        owners: dict[Path, str] = {}
        for label, folder in self.folders.items():
            if (other := owners.setdefault(folder, label)) != label:
                raise UserError(f"{other!r} and {label!r} would share {folder}. Rename one.")
            for path in filter(Path.exists, files.find_files(folder) if folder.is_dir() else []):
                self._earlier[path.stat().st_size].append(path)
        self._places = {folder.resolve() for folder in self.folders.values()}

    def holds(self, path: Path) -> bool:
        folder = path.parent.resolve()
        return not self._places.isdisjoint((folder, *folder.parents))

    def sort(self, path: Path, label: str) -> Path | None:
        """The file that the photo was there as, if it was."""
        for other in self._earlier[path.stat().st_size]:
            if filecmp.cmp(path, other, False):
                return other
        (folder := self.folders[label]).mkdir(parents=True, exist_ok=True)
        numbered = (f"{_short(path.stem)} ({n}){path.suffix}" for n in itertools.count(2))
        for name in itertools.chain([path.name], numbered):
            try:
                (folder / name).symlink_to(path.resolve()) if self._link else _copy(
                    path, folder / name
                )
            except FileExistsError:
                continue
            break
        return None


def _copy(path: Path, target: Path) -> None:
    target.touch(0o600, exist_ok=False)  # takes the name, or fails if anything has it
    try:
        with naming(target):
            shutil.copy2(path, target)
    except BaseException:
        target.unlink()
        raise


def _folder(root: Path, label: str) -> Path:
    return root.joinpath(*(UNSAFE.sub("_", _short(part)) or "_" for part in label.split("/")))


def _short(name: str) -> str:
    return os.fsencode(name)[:MOST_NAME_BYTES].decode(errors="ignore")
