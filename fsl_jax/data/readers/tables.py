"""A table's cells -> the file, the class and the split of each row."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fsl_jax.data.readers.cells import SAMPLED_LINES, Lines
from fsl_jax.data.readers.files import is_image
from fsl_jax.data.readers.index import Index
from fsl_jax.data.readers.names import (
    MEANT_AS_LABELS,
    class_name,
    header_word,
    loose,
    split_in,
    split_of,
)
from fsl_jax.errors import UserError, some

LABEL_HEADERS = (  # the first that a table has is taken
    *("label", "class", "classname", "labelname", "category", "labels", "classid"),
    *("species", "breed", "target", "diagnosis", "dx", "categoryid", "labelid"),
)
FILE_HEADER = re.compile(r"file|path|image|img|photo|picture|^id$|^name$")
SPLIT_HEADERS = ("split", "set", "subset", "partition", "usage")
UNLABELLED, AND = "unlabelled", "\0"  # for a row with no class ticked, and between several

WITHHELD = "-1"  # among classes numbered from 0

Columns = dict[int, list[str]]


class Entry(NamedTuple):
    line: int
    file: str
    label: str
    split: str  # empty if the table has no such column


class Table(NamedTuple):
    path: Path
    entries: list[Entry]
    guess: str  # the column taken for the classes, unless its header or the file's name shows it


class Unclear(UserError):
    """A table of images that does not show their classes. It is `harmless` if it has none."""

    def __init__(self, message: str, harmless: bool) -> None:
        super().__init__(message)
        self.harmless = harmless


def interpret(path: Path, lines: Lines, index: Index) -> Table | None:
    """None if the table names no images, or says nothing about them."""
    if (place := _file_column(path, lines, index)) is None:
        return None
    titles, rows = _header_and_rows(lines, place, index)
    header = list(map(header_word, titles))
    width = max(len(cells) for _, cells in rows)
    columns = {i: [c[i] if i < len(c) else "" for _, c in rows] for i in range(width)}
    files = columns.pop(place)
    splits = _pop_splits(columns, header) or [""] * len(rows)
    # A column without a header is pandas' index.
    columns = {i: c for i, c in columns.items() if any(c) and header[i : i + 1] != [""]}
    if not columns:
        return None
    labels, guess = _labels(path, columns, titles, header, index)
    if all(label.isdigit() or label == WITHHELD for label in labels) and set(labels) != {
        WITHHELD,
        "1",
    }:
        labels = [UNLABELLED if label == WITHHELD else label for label in labels]
    entries = []
    for (number, cells), file, label, split in zip(rows, files, labels, splits, strict=True):
        where = f"{path}, line {number}"
        if not (file and label) or (is_image(files[0]) and not index.names_an_image(file)):
            raise UserError(f"{where} needs an image file and a class, and has {some(cells, 3)!r}.")
        if AND in label:
            raise UserError(f"{where} has several classes: {some(label.split(AND))}. Keep one.")
        if any(splits) and not split_of(split):
            raise UserError(f"{where}: the split must be train, val or test, not {split!r}.")
        label = class_name(" ".join(label.split()))
        entries.append(Entry(number, file, label, split_of(split) or ""))
    return Table(path, entries, guess)


def is_header(cells: list[str]) -> bool:
    return not set(map(header_word, cells)).isdisjoint(LABEL_HEADERS)


def _file_column(path: Path, lines: Lines, index: Index) -> int | None:
    """Numbers may be ids, or row numbers, or classes. The header or the name decides."""
    sample = [cells for _, cells in lines[:SAMPLED_LINES]]
    for cells in sample:
        if (place := next((i for i, c in enumerate(cells) if is_image(c)), None)) is not None:
            return place
    ranks = {}
    for i in range(max(map(len, sample), default=0)):
        column = [cells[i] for cells in sample if i < len(cells)]
        ids = set(filter(index.names_an_image, column))
        titled = any(FILE_HEADER.search(cell.casefold()) for cell in column[:5] if cell not in ids)
        titled |= not i and len(ids) == len(sample) and bool(MEANT_AS_LABELS.search(path.stem))
        if 2 * len(ids) >= len(sample) > 1 and (titled or not all(map(str.isdigit, ids))):
            ranks[i] = titled, len(ids)
    return max(ranks, key=ranks.__getitem__, default=None)


def _header_and_rows(lines: Lines, place: int, index: Index) -> tuple[list[str], Lines]:
    """Titles may stand above the header, and comments or the header again among the rows."""
    fits = (place < len(cells) and index.names_an_image(cells[place]) for _, cells in lines)
    first = next(i for i, fit in enumerate(fits) if fit)
    above = [i for i in range(first) if sum(map(bool, lines[i][1])) > 1]
    known = [i for i in above if is_header(lines[i][1])]
    titles: list[str] = []
    if known or above:  # a first row with a bad name must not pass for the header
        first = (known or above)[-1] + 1
        titles = lines[first - 1][1]
    rows = [
        (number, cells)
        for number, cells in lines[first:]
        if cells != titles and (not cells[0].startswith("#") or is_image(cells[0]))
    ]
    return titles, rows


def _pop_splits(columns: Columns, header: list[str]) -> list[str] | None:
    for i, column in columns.items():
        title = "".join(header[i : i + 1])
        named: Callable[..., bool] = any if title in SPLIT_HEADERS else all
        if title not in LABEL_HEADERS and named(map(split_of, column)):
            return columns.pop(i)
    return None


def _labels(
    path: Path, columns: Columns, titles: list[str], header: list[str], index: Index
) -> tuple[list[str], str]:
    """Each row's class, and the header or number of their column if it is only a guess."""
    for word in LABEL_HEADERS:
        if word in header and header.index(word) in columns:
            return columns[header.index(word)], ""
    if len(columns) == 1:
        ((i, column),) = columns.items()
        if not titles and (MEANT_AS_LABELS.search(path.stem) or split_in(path.stem)):
            return column, ""
        if len(set(column)) < 0.8 * len(column):  # unlike ids and checksums
            return column, "".join(titles[i : i + 1]) or str(i + 1)
    flags = {"0", "1", "0.0", "1.0"}
    if (
        len(columns) > 1
        and max(columns) < len(titles)
        and all(set(column) <= flags for column in columns.values())
    ):
        names = [titles[i] for i in columns]  # Roboflow's: a column for each class
        rows = zip(*columns.values(), strict=True)
        chosen = ([n for n, flag in zip(names, row, strict=True) if float(flag)] for row in rows)
        return [AND.join(classes) or UNLABELLED for classes in chosen], ""
    words = [set(c) for c in columns.values() if not any(re.match(r"-?\d", cell) for cell in c)]
    rows_count = len(next(iter(columns.values())))
    could_be = [values for values in words if 1 < len(values) <= rows_count / 2]
    raise Unclear(
        f"{path} does not show which column is the class. Separate the columns by commas, "
        "semicolons or tabs, and head that one `label`.",
        not could_be or any(all(loose(v) in index.folders for v in values) for values in could_be),
    )
