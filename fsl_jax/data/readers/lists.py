"""Images whose labels or splits are in lists: a row for each image, or for each class."""

import collections
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from fsl_jax.data.readers import cells, tables
from fsl_jax.data.readers.files import TABLES, is_image
from fsl_jax.data.readers.index import Index
from fsl_jax.data.readers.listing import (
    UNSPLIT,
    Found,
    Listing,
    Tree,
    check_download,
    one_per_split,
)
from fsl_jax.data.readers.names import MEANT_AS_LABELS, class_name, split_in, split_of
from fsl_jax.data.readers.tables import Table, Unclear
from fsl_jax.errors import UserError, some

SAMPLED_BYTES = 2**16


def candidates(tree: Tree) -> Iterator[Path]:
    """The files that may be tables. One named after an image describes that image alone."""
    for folder, names in tree.files.items():
        if texts := [name for name in names if name.lower().endswith(TABLES)]:
            paths = (folder / name for name in texts)
            yield from (
                path for path in paths if path.stem not in tree.stems and not is_image(path.stem)
            )


def mentions_images(path: Path, index: Index) -> bool:
    """A quick look at a file's start, whatever its encoding."""
    with path.open("rb") as file:
        start = file.read(SAMPLED_BYTES).replace(b"\0", b"").decode("utf-8-sig", "replace")
    fields = {field.strip() for field in re.split(r'[,;\t\r\n"]', start)}
    named = set(filter(index.names_an_image, fields.union(*map(str.split, fields)) - {""}))
    if path.suffix.lower() != ".txt":
        return bool(named) or "image_id" in fields  # COCO's names may come later
    return sum(bool(MEANT_AS_LABELS.search(path.stem)) or not name.isdigit() for name in named) > 1


def find_split_lists(index: Index) -> Iterator[Found]:
    """`{train,val,test}.csv`, `.txt` or `.json`, of images with their classes, or of classes."""
    tree = index.tree
    for folder, names in tree.files.items() if tree.with_images else ():
        files = [(s, folder / name) for name in names if (s := split_of(name.split(".")[0]))]
        for suffixes in ((".csv", ".tsv"), (".txt",), (".json", ".jsonl")):
            lists = [(s, path) for s, path in files if path.suffix.lower() in suffixes]
            if len(lists) > 1 and sum(_gives_classes(path, index) for _, path in lists) > 1:
                yield Found(folder, "lists", functools.partial(_read_splits, lists, index))
                break


def _gives_classes(path: Path, index: Index) -> bool:
    """A faulty one counts too, so that reading it names the fault."""
    try:
        check_download(path)
        lines = cells.read(path, index.names_an_image)[: cells.SAMPLED_LINES]
        return bool(tables.interpret(path, lines, index)) or _names_classes(lines, index)
    except UserError:
        return path.suffix.lower() in (".csv", ".tsv") or mentions_images(path, index)


def _names_classes(lines: cells.Lines, index: Index) -> bool:
    return any(row and index.find_class(row[0]) for _, row in lines)


def attempt(path: Path, lines: cells.Lines, index: Index) -> Table | Unclear | None:
    try:
        return tables.interpret(path, lines, index)
    except Unclear as unclear:
        return unclear


def surest(found: Sequence[Table | Unclear], lenient: bool = False) -> list[Table]:
    """The tables that show their classes, or else those at which one can guess.

    If `lenient`, a table that seems to have none is passed over.
    """
    tables = [table for table in found if isinstance(table, Table)]
    if sure := [table for table in tables if not table.guess]:
        return sure
    for unclear in found:
        if isinstance(unclear, Unclear) and not (unclear.harmless and (lenient or tables)):
            raise unclear
    return tables


def _read_splits(lists: list[tuple[str, Path]], index: Index) -> Listing:
    of_images: list[Table | Unclear] = []
    of_classes = Listing({})
    for split, path in one_per_split(lists).items():
        check_download(path)
        lines = cells.read(path, index.names_an_image)
        if table := attempt(path, lines, index):
            of_images.append(table)
        elif _names_classes(lines, index):
            _add_classes(of_classes, path, lines, split, index)
    listing = of_tables(surest(of_images), index)
    numbers = [name for classes in listing.splits.values() for name in classes]
    if lists[0][1].suffix.lower() not in (".csv", ".tsv") or len(set(numbers)) < len(numbers):
        name_by_folders(listing, index.tree)
    listing.splits |= of_classes.splits
    listing.tables += of_classes.tables
    return listing


def _add_classes(
    listing: Listing, path: Path, lines: cells.Lines, split: str, index: Index
) -> None:
    classes = listing.splits.setdefault(split, {})
    listing.tables.append(path)
    for number, (written, *others) in lines:
        if len(folders := index.find_class(written)) == 1:
            name = written.replace("\\", "/") if re.search(r"[/\\]", written) else folders[0].name
            name = others[0] if path.suffix.lower() == ".json" else name
            classes.setdefault(class_name(name), []).extend(index.tree.images(folders[0]))
        elif folders or not tables.is_header([written, *others]):
            raise UserError(
                f"{path}, line {number}: {written!r} is neither an image file, nor the name of one "
                f"class folder in {index.tree.root}."
            )


def of_tables(found: Sequence[Table], index: Index) -> Listing:
    """An image's split is its row's, or else its table's by name, or else its folder's."""
    tree, listing = index.tree, Listing({}, tables=[table.path for table in found])
    split_above = functools.cache(lambda folder: tree.split_above(Path(folder, "image")))
    labels: dict[str, tuple[str, Path, int]] = {}
    splits: dict[str, dict[str, None]] = collections.defaultdict(dict)  # of each image, in order
    for path, entries, _ in found:
        named = (split_in(path.name.split(".")[0]) or [tree.split_above(path)])[0]
        for line, name, label, split in entries:
            where, files = f"{path}, line {line}", index.find(name, label, path, split or named)
            if not files:
                listing.faults.append(f"{where}: there is no {name} in {tree.root}.")
                continue
            if len(files) > 1:
                raise UserError(
                    f"{where}: {name} could be {some(files, 3)}. Write more of its path."
                )
            earlier, table, number = labels.setdefault(files[0], (label, path, line))
            if earlier != label:
                cure = f" of {table}. Choose one with --config.data.labels=FILE" * (table != path)
                raise UserError(
                    f"{where}: {name} is {label!r}, but {earlier!r} on line {number}{cure}."
                )
            splits[files[0]][split or named or split_above(files[0].rpartition("/")[0])] = None
    for file, (label, *_) in labels.items():
        for split in [split for split in splits[file] if split] or [UNSPLIT]:
            listing.splits.setdefault(split, {}).setdefault(label, []).append(file)
    return listing


def name_by_folders(listing: Listing, tree: Tree) -> None:
    """Where each class is a number and has a folder to itself, let the folder name it."""
    renamed = {}
    for split, classes in listing.splits.items():
        homes = [{str(file).rpartition("/")[0] for file in files} for files in classes.values()]
        folders = [Path(*home) for home in homes if len(home) == 1]
        names = [class_name(folder.name) for folder in folders]
        if len(set(names)) < len(names):  # as in Omniglot
            names = [class_name("/".join(folder.parts[-2:])) for folder in folders]
        own = len(set(folders)) == len(classes) > 1 and tree.splits.keys().isdisjoint(folders)
        if not (own and all(map(str.isdigit, classes))):
            return
        renamed[split] = dict(zip(names, classes.values(), strict=True))
    listing.splits = renamed
