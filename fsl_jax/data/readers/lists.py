"""Datasets whose labels or splits are in lists: a row for each image, or for each class."""

import csv
import functools
import io
import re
from collections.abc import Iterator
from pathlib import Path

from fsl_jax.data.readers.images import class_name, is_image
from fsl_jax.data.readers.listing import (
    UNSPLIT,
    Found,
    Listing,
    Tree,
    check_download,
    one_per_split,
    split_of,
)
from fsl_jax.errors import UserError, some

TABLES = (".csv", ".tsv")
LABEL_HEADERS = ("label", "class", "classname", "labelname", "category", "labels", "classid")
RAVI_NAME = re.compile(r"(n\d{8})(\d{8})\.jpg")

Lines = list[tuple[int, list[str]]]  # the number and cells of each line that has any


def find_split_lists(tree: Tree) -> Iterator[Found]:
    """`{train,val,test}.csv`, or `.txt` with a class a line."""
    classes = {_key(folder.name) for folder in tree.with_images}
    for folder, names in tree.files.items() if classes else ():
        files = [(s, folder / name) for name in names if (s := split_of(name.split(".")[0]))]
        lists = [(split, path) for split, path in files if path.suffix.lower() in TABLES] or [
            (split, path)
            for split, path in files
            if path.suffix.lower() == ".txt"
            and classes.intersection(map(_key, path.read_text("utf-8-sig", "replace").splitlines()))
        ]
        if len(lists) > 1:
            yield Found(folder, "lists", functools.partial(_read, tree, lists))


def find_single_list(tree: Tree) -> Iterator[Found]:
    """One table of any name, with or without a `split` column."""
    for folder, names in tree.files.items() if tree.with_images else ():
        for path in (folder / name for name in names if name.lower().endswith(TABLES)):
            yield Found(path, "a list", functools.partial(_read, tree, [(UNSPLIT, path)]))


def _key(name: str) -> str:
    """Lists made on Windows or macOS ignore case, as their file systems do."""
    return class_name(name).strip().replace("\\", "/").casefold()


class _Index:
    """Finds the file that a row means. Lists rarely say which folder their paths start from."""

    def __init__(self, tree: Tree) -> None:
        self.tree, skip = tree, len(str(tree.root))
        self.paths = [(_key(path[skip:]).lstrip("/"), path) for path in tree.images(tree.root)]
        self.whole = dict(self.paths)
        self.endings: dict[int, dict[str, list[str]]] = {}
        self.folders: dict[str, list[Path]] = {}
        for folder in tree.files:
            self.folders.setdefault(_key(folder.name), []).append(folder)

    def ending_in(self, name: str) -> list[str]:
        if (depth := name.count("/") + 1) not in self.endings:
            self.endings[depth] = {}
            for key, path in self.paths:
                self.endings[depth].setdefault("/".join(key.split("/")[-depth:]), []).append(path)
        return self.endings[depth].get(name, [])

    def find(self, written: str, label: str, split: str) -> list[str]:
        parts = [part for part in _key(written).split("/") if part not in ("", ".", "..")]
        name = "/".join(parts)
        paths = self.ending_in(f"{_key(label)}/{name}") or self.ending_in(name)
        if not paths:  # a path that starts above the dataset, or on another machine
            tails = ("/".join(parts[start:]) for start in range(len(parts)))
            paths = [self.whole[tail] for tail in tails if tail in self.whole][:1]
        if not paths and (ravi := RAVI_NAME.fullmatch(name)):
            paths = self.in_ilsvrc(ravi[1])[int(ravi[2]) - 1 : int(ravi[2])]
        if len(paths) > 1:
            above = {path: Path(path).relative_to(self.tree.root).parts for path in paths}
            paths = (
                [path for path in paths if split in map(split_of, above[path])]
                or [path for path in paths if "images" in above[path]]
                or [path for path in paths if path.endswith(written)]
                or paths
            )
        return paths

    @functools.cache  # noqa: B019 (one index is made for each dataset that is decoded)
    def in_ilsvrc(self, wnid: str) -> list[str]:
        """Ravi's names count through a class's files `<wnid>_<n>.JPEG` in the order of n."""
        paths = [path for f in self.folders.get(wnid, []) for path in self.tree.own_images(f)]
        numbered = [(re.search(rf"{wnid}_(\d+)\.\w+$", path), path) for path in paths]
        return [path for _, path in sorted((int(n[1]), path) for n, path in numbered if n)]


def _read(tree: Tree, lists: list[tuple[str, Path]]) -> Listing:
    index, listing = _Index(tree), Listing({})
    for split, path in one_per_split(lists).items():
        lines = _lines(path)
        if any(is_image(cell) for _, cells in lines for cell in cells):
            _add_images(listing, path, lines, split, index)
        else:
            _add_classes(listing, path, lines, split, index)
    spellings: dict[str, str] = {}
    for name in (name for classes in listing.splits.values() for name in classes):
        visible = "".join(filter(str.isprintable, name.casefold()))
        if (other := spellings.setdefault(visible, name)) != name:
            raise UserError(
                f"The lists have both classes {other!r} and {name!r}. Use one spelling."
            )
    return listing


def _lines(path: Path) -> Lines:
    check_download(path)
    try:
        text = path.read_text("utf-8-sig")
        # The right separator is the one that leaves file names in cells of their own.
        tables = [list(_cells(text, separator)) for separator in ",;\t"]
    except (UnicodeError, csv.Error) as error:
        raise UserError(f'{path} cannot be read ({error}). Save it as "CSV UTF-8".') from None
    return max(tables, key=lambda t: sum(len(c) > 1 and any(map(is_image, c)) for _, c in t))


def _cells(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            yield reader.line_num, cells


def _add_classes(listing: Listing, path: Path, lines: Lines, split: str, index: _Index) -> None:
    classes = listing.splits.setdefault(split, {})
    for number, (name, *others) in lines:
        folders = index.folders.get(_key(name), [])
        folders = [f for f in folders if split_of(f.parent.name) == "train"] or folders  # ILSVRC
        if len(folders) == 1:
            classes[class_name(folders[0].name)] = list(index.tree.images(folders[0]))
        elif folders or not any(_header_word(cell) in LABEL_HEADERS for cell in (name, *others)):
            raise UserError(
                f"{path}, line {number}: {name!r} is neither an image file with its extension, "
                f"nor the name of one class folder in {index.tree.root}."
            )


def _add_images(listing: Listing, path: Path, lines: Lines, split: str, index: _Index) -> None:
    first = next(i for i, (_, cells) in enumerate(lines) if any(map(is_image, cells)))
    titles = [[_header_word(cell) for cell in cells] for _, cells in lines[:first]]
    header = next((cells for cells in titles[::-1] if set(cells) & set(LABEL_HEADERS)), [])
    file_column = [is_image(cell) for cell in lines[first][1]].index(True)
    label_column = _label_column(path, header, lines[first:], file_column)
    if header:
        first = titles.index(header) + 1  # so that a first row with a bad name is not lost
    labels: dict[str, tuple[str, int]] = {}
    for number, cells in lines[first:]:
        if cells[0].startswith("#") and not is_image(cells[0]):
            continue
        if header and [_header_word(cell) for cell in cells] == header:
            continue
        row, where = dict(enumerate(cells)), f"{path}, line {number}"
        name = row.get(file_column, "")
        label = class_name(" ".join(row.get(label_column, "").split()))
        if not (is_image(name) and label):
            raise UserError(f"{where} needs an image file and a class, and has {some(cells, 3)!r}.")
        part: str | None = split
        if split == UNSPLIT and "split" in header:
            part = split_of(row.get(header.index("split"), ""))
        if part is None:
            raise UserError(f"{where}: the split must be train, val or test.")
        classes, files = listing.splits.setdefault(part, {}), index.find(name, label, part)
        if not files:
            listing.faults.append(f"{where}: there is no {name} in {index.tree.root}.")
        elif len(files) > 1:
            raise UserError(f"{where}: {name} could be {some(files, 3)}. Write its folder too.")
        elif files[0] not in labels:
            labels[files[0]] = label, number
            classes.setdefault(label, []).append(files[0])
        elif (earlier := labels[files[0]])[0] != label:
            raise UserError(
                f"{where}: {name} is {label!r}, but {earlier[0]!r} on line {earlier[1]}."
            )


def _header_word(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _label_column(path: Path, header: list[str], rows: Lines, file_column: int) -> int:
    for word in LABEL_HEADERS:
        if word in header:
            return header.index(word)
    others = {i for _, cells in rows for i, cell in enumerate(cells) if cell} - {file_column}
    if len(others) != 1:
        raise UserError(
            f"{path} does not show which column is the class. Separate the columns by commas, "
            "semicolons or tabs, under the header filename,label."
        )
    return others.pop()
