"""Finding image files, and counting the others."""

import collections
import errno
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from fsl_jax.errors import UserError, some

FORMATS = {  # Pillow has more, and for some of them it starts other programs
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm", ".pbm"),
    "AVIF": (".avif",),
    "HEIF": (".heic", ".heif"),
}
EXTENSIONS = tuple(itertools.chain(*FORMATS.values()))
TABLES = (".csv", ".tsv", ".txt", ".json", ".jsonl")
OTHER_TABLES = (".xlsx", ".xls", ".ods", ".parquet")
NO_PICTURES = (*TABLES, *OTHER_TABLES, ".md", ".html", ".xml", ".xmp", ".ini", ".db", ".py", ".fsl")
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def is_stray(name: str) -> bool:
    """Whether a system, and not the user, put this file or folder there."""
    return name.startswith(".") or name in SYSTEM_FOLDERS


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[Path, list[str]]]:
    """Each folder and the names of its files, sorted, parents first. It follows links."""
    if (real := folder.resolve()) in above:
        return
    entries = sorted(_entries(folder))
    yield folder, [name for name, is_folder in entries if not is_folder]
    for name, is_folder in entries:
        if is_folder:
            yield from walk(folder / name, (*above, real))


def _entries(folder: Path) -> Iterator[tuple[str, bool]]:
    with os.scandir(folder) as listing:
        for entry in (entry for entry in listing if not is_stray(entry.name)):
            try:
                yield entry.name, entry.is_dir()
            except OSError as error:
                if error.errno != errno.ELOOP:  # a link that leads back to itself holds nothing
                    raise


def find_files(folder: Path) -> list[Path]:
    """The files at any depth, sorted."""
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder.resolve()}.")
    return sorted(at / name for at, names in walk(folder) for name in names)


def count_unread(names: Iterable[str]) -> list[str]:
    """A note on the files that may hold pictures, such as raw photos and videos, if any."""
    others = (name for name in names if not name.lower().endswith(EXTENSIONS + NO_PICTURES))
    kinds = collections.Counter(Path(name).suffix.lower() or "without a type" for name in others)
    counts = some(f"{count:,} {kind}" for kind, count in kinds.most_common())
    return [f"Files of kinds that are not read: {counts}."] if kinds else []
