"""A folder of examples, or a table such as corrected predictions -> photos and their labels."""

import re
import shlex
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fsl_jax.data.readers import cells, files, labelled, unused
from fsl_jax.data.readers.listing import UNSPLIT, Tree, pool
from fsl_jax.data.readers.names import MEANT_AS_LABELS, class_name, header_word
from fsl_jax.errors import UserError, some

LOOKED_FOR = f"These count, at any depth: {' '.join(files.EXTENSIONS)}."
UNKNOWN = "unknown"  # the answer for a photo unlike all examples

Labelled = list[tuple[Path, str]]


def read(path: Path, labels: str = "") -> tuple[Labelled, list[str]]:
    """The examples in a folder or a table, and notes. `labels` is the option `data.labels`."""
    if path.is_dir():
        return _in_folder(path, labels)
    if not path.exists():
        raise UserError(f"There is no folder or table {path.resolve()}.")
    if path.suffix.lower() not in files.TABLES:
        raise UserError(f'{path} is no folder, and no table that is read. Save it as "CSV UTF-8".')
    examples, notes = _in_table(path) or _in_folder(path.parent, str(path.absolute()))
    if not examples:
        raise UserError(f"No photo in {path} has a label.")
    return examples, notes


def as_known(names: Sequence[str], known: Sequence[Any]) -> list[Any]:
    """Files hold text, where a classifier from Python may have numbers as its labels."""
    by_name = {str(label): label for label in known}
    return [by_name.get(name, name) for name in names]


def _in_folder(folder: Path, labels: str) -> tuple[Labelled, list[str]]:
    """A folder of images alone is one class."""
    tree = Tree(folder.absolute(), folder.absolute())
    listing = (found := labelled.find(tree, labels, "outer")) and found.read()
    if listing and listing.faults:
        raise UserError(f"Examples are missing: {some(listing.faults, 3)}")
    if not listing or not any(listing.splits.values()):
        seen = [name for names in tree.files.values() for name in names]
        empty = some(name for name in seen if name.lower().endswith(files.TABLES))
        is_flat = tree.own_images(tree.root) and not tree.holding_images(tree.root)
        if is_flat and not (labels or MEANT_AS_LABELS.search(empty)):
            name = class_name(folder.resolve().name)
            return [(Path(file), name) for file in tree.images(tree.root)], files.count_unread(seen)
        unread = [f"No image has a class in {empty}. "] * bool(empty) + files.count_unread(seen)
        raise UserError(
            f"{folder.resolve()} has no folders of images that are classes, and no table of them. "
            f"It needs a folder per class, as in {folder / 'cat' / '1.jpg'}, or "
            f"--config.data.labels=FILE.csv. {LOOKED_FOR} {''.join(unread)}".strip()
        )
    splits = listing.splits
    classes = splits.get(UNSPLIT) or splits.get("train") or next(iter(splits.values()))
    if len(splits) > 1 and not listing.tables:
        first = Path(str(next(iter(classes.values()))[0]))
        home = next(above for above in reversed(first.parents) if above in tree.splits)
        raise UserError(
            f"{folder} holds splits ({some(splits)}), not classes. Give one of them, as in "
            f"--support={shlex.quote(str(folder / tree.name(home)))}"
        )
    if sum(map(len, splits.values())) == len(every := pool(splits.values())):
        classes = every  # these are splits of the classes, so none holds the queries
    listing.splits = {UNSPLIT: classes}
    examples = [(Path(str(file)), name) for name in sorted(classes) for file in classes[name]]
    return examples, listing.notes + unused.notes(tree, listing)


def _in_table(path: Path) -> tuple[Labelled, list[str]] | None:
    """The photos and labels under the headers `path` and `label`, if there are such; and notes."""
    lines = [own for _, own in cells.read(path, files.is_image)]
    headers = (n for n, own in enumerate(lines) if {"path", "label"} <= set(map(header_word, own)))
    if (top := next(headers, None)) is None:  # a title may stand above it
        return None
    header = [header_word(cell) for cell in lines[top]]
    rows = [dict(zip(header, map(cells.from_cell, own), strict=False)) for own in lines[top + 1 :]]
    labelled = [
        (row.get("path", ""), class_name(label))
        for row in rows
        if (label := row.get("label"))
        and label != UNKNOWN
        and not (row.get("error") and not row.get("probability"))
    ]
    paths = _located([name for name, _ in labelled], path)
    notes = [f"In {path}, rows without a class are left out: {len(rows) - len(labelled):,}."]
    pairs = [(photo, label) for photo, (_, label) in zip(paths, labelled, strict=True)]
    return pairs, notes * (len(labelled) < len(rows))


def _located(names: list[str], table: Path) -> list[Path]:
    """Paths start from the table's folder, or from the current one, as those of `--query` did."""
    names = [re.sub(r"\\u(dc[89a-f][\da-f])", lambda x: chr(int(x[1], 16)), name) for name in names]
    if not any("/" in name for name in names):  # as Windows writes them
        names = [name.replace("\\", "/") for name in names]
    starts = list(dict.fromkeys((table.parent.resolve(), Path.cwd().resolve())))
    readings = [[_as_on_disk(start, name) for name in names] for start in starts]
    missing = [[path for path in paths if not path.is_file()] for paths in readings]
    whole = [paths for paths, gone in zip(readings, missing, strict=True) if not gone]
    if not whole:
        fewest = min(missing, key=len)
        raise UserError(f"Examples in {table} are missing: {some(fewest, 3)}.")
    for one, other in zip(whole[0], whole[-1], strict=True):
        if not one.samefile(other):
            raise UserError(f"{table} may mean {one} or {other}. Write its paths in full.")
    return whole[0]


def _as_on_disk(start: Path, name: str) -> Path:
    """A table from a Mac may spell accents apart from their letters, where this disk does not."""
    spellings = name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    paths = [start / Path(spelling).expanduser() for spelling in dict.fromkeys(spellings)]
    return next(filter(Path.is_file, paths), paths[0])
