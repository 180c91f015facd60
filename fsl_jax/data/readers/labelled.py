"""Image files and what labels them: tables, or else folders. Training and prediction share this."""

import contextlib
import functools
import shlex
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from fsl_jax.data.readers import cells, folders, lists
from fsl_jax.data.readers.files import OTHER_TABLES
from fsl_jax.data.readers.index import Index
from fsl_jax.data.readers.listing import UNSPLIT, Found, Listing, Tree, choose, pool, tells
from fsl_jax.data.readers.names import (
    MEANT_AS_LABELS,
    UNSORTED,
    are_containers,
    check_spelling,
    loose,
)
from fsl_jax.data.readers.tables import Table, Unclear, interpret
from fsl_jax.errors import UserError, some

FOLDER_CHOICES = ("folders", *folders.LEVELS)  # `data.labels` is one of these, a table, or empty
BY_FOLDERS = "--config.data.labels=folders"
PREDICTIONS = b"path,label,probability"  # how our own output starts


def find(
    tree: Tree, labels: str, usual: str, telltale: str = "", standard: Collection[str] = ()
) -> Found | None:
    """The reading of a tree's images, if there is one.

    Args:
        tree: The files.
        labels: The option `data.labels`.
        usual: Which of `folders.LEVELS` are the classes, where the option does not say.
        telltale: In the path of the dataset, if it lies among others.
        standard: The names of a benchmark's classes.
    """

    def by_folders(level: str) -> Found | None:
        return choose(tree, folders.find_split_folders(tree, level, usual), telltale) or choose(
            tree, folders.find_class_folders(tree, standard, level, usual), telltale
        )

    def is_named(found: Found | None) -> bool:
        return bool(found and found.place != tree.root and tells(telltale, tree.name(found.place)))

    index = Index(tree)
    if labels in FOLDER_CHOICES:
        found = by_folders(labels.removeprefix("folders"))
    elif labels:
        found = Found(tree.root, "a table", functools.partial(_read_named, labels, index))
    elif found := choose(tree, lists.find_split_lists(index), telltale):
        rival = choose(
            tree, filter(is_named, folders.find_split_folders(tree, "", usual)), telltale
        )
        found = rival if rival and not is_named(found) and found.place != tree.root else found
    else:
        found = _by_tables(index, by_folders(usual), bool(standard)) or by_folders("")
    return found and found._replace(read=functools.partial(_tidied, found.read))


def locate(labels: str, root: Path) -> Path:
    """A table's path starts from the dataset's folder, or else from the current one."""
    path = Path(labels).expanduser()
    return root / path if (root / path).is_file() else path.resolve()


def _read_named(labels: str, index: Index) -> Listing:
    root = index.tree.root
    places = locate(labels, root), *(archive / labels for archive in index.tree.children[root])
    if not (path := next(filter(Path.is_file, places), None)):
        raise UserError(
            f"data.labels is {labels!r}, and there is no such file. Name a table, or choose from: "
            f"{', '.join(FOLDER_CHOICES)}."
        )
    if not (table := interpret(path, cells.read(path, index.names_an_image), index)):
        raise UserError(f"{path} has no column of the images in {index.tree.root} with a class.")
    listing = lists.of_tables([table], index)
    lists.name_by_folders(listing, index.tree)
    return listing


def _by_tables(index: Index, by_folders: Found | None, is_benchmark: bool) -> Found | None:
    """What the tables make of the images. None leaves them to the folders."""
    theirs: dict[str, str] = {}
    with contextlib.suppress(UserError):
        theirs = _classes_by_file(by_folders.read()) if by_folders else {}
    if len(classes := set(theirs.values())) < 2 or (are_containers(classes) and not is_benchmark):
        theirs = {}
    try:
        tables = lists.surest(list(_tables(index)), lenient=bool(theirs))
        listing = lists.of_tables(tables, index)
    except UserError as error:
        cure = f" If the classes are the folders ({some(sorted(classes), 3)}), set {BY_FOLDERS}."
        raise UserError(f"{error}{cure * bool(theirs)}") from None
    lists.name_by_folders(listing, index.tree)
    ours = _classes_by_file(listing)
    settled = is_benchmark or (by_folders and by_folders.form == "split folders")
    if not tables or (theirs and (not ours or (settled and ours.keys().isdisjoint(theirs)))):
        return None
    if theirs:
        _refuse_two_readings(index.tree, tables, ours, theirs)
    names = some(map(index.tree.name, listing.tables), 3)
    listing.notes += [f"The classes are those in {names}."] * (len(classes) > 1 and ours != theirs)
    return Found(index.tree.root, f"the images in {names}", lambda: listing)


def _tables(index: Index) -> Iterator[Table | Unclear]:
    for folder, names in index.tree.files.items():
        for name in (name for name in names if name.lower().endswith(OTHER_TABLES)):
            exported = any((folder / name).with_suffix(s).name in names for s in (".csv", ".tsv"))
            if MEANT_AS_LABELS.search(name) and not exported:
                raise UserError(f'{folder / name} is not read. Save it as "CSV UTF-8".')
    for path in lists.candidates(index.tree):
        with path.open("rb") as file:
            has_guesses = PREDICTIONS in file.readline(100) or "submission" in path.name.lower()
        if has_guesses or not lists.mentions_images(path, index):
            continue
        if table := lists.attempt(path, cells.read(path, index.names_an_image), index):
            yield table


def _classes_by_file(listing: Listing) -> dict[str, str]:
    classes = pool(listing.splits.values())
    return {str(file): name for name, files in classes.items() for file in files}


def _refuse_two_readings(
    tree: Tree, tables: list[Table], ours: dict[str, str], theirs: dict[str, str]
) -> None:
    """A table wins over folders that are something else, such as days. Not over rival classes."""
    pairs = [(loose(label), loose(theirs[file])) for file, label in ours.items() if file in theirs]
    same = sum(label in folder.split("/") or label == folder for label, folder in pairs)
    one_to_one = len(set(pairs)) == len(dict(pairs)) == len({folder for _, folder in pairs})
    if 2 * len(pairs) < len(theirs):
        reason = f"it labels only {len(pairs):,} of the {len(theirs):,} images in them"
    elif len(pairs) / 2 < same < len(pairs):
        reason = f"{len(pairs) - same:,} of its images lie in the folder of another class"
    elif tables[0].guess and not one_to_one:
        reason = f"its column {tables[0].guess!r} may not be the class"
    else:
        return
    raise UserError(
        f"{tables[0].path} and the folders disagree: {reason}. Choose:\n"
        f"  --config.data.labels={shlex.quote(tree.name(tables[0].path))} gives {_summary(ours)}\n"
        f"  {BY_FOLDERS} gives {_summary(theirs)}"
    )


def _summary(classes_by_file: dict[str, str]) -> str:
    classes = sorted(set(classes_by_file.values()))
    return f"{len(classes_by_file):,} images in {len(classes):,} classes: {some(classes, 4)}"


def _tidied(read: Callable[[], Listing]) -> Listing:
    """Images that are marked as unsorted have no class, and a lone split is no split."""
    listing = read()
    splits = {
        split: {name: files for name, files in classes.items() if not UNSORTED.fullmatch(name)}
        for split, classes in listing.splits.items()
    }
    splits = {split: classes for split, classes in splits.items() if classes}
    if len(splits.keys() - {UNSPLIT}) > 1:
        splits.pop(UNSPLIT, None)
    else:
        splits = {UNSPLIT: pool(splits.values())}
    listing.splits = splits
    check_spelling(pool(splits.values()))
    return listing
