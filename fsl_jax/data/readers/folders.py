"""Images whose folders give their classes."""

import collections
import functools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from fsl_jax.data.readers.listing import UNSPLIT, Classes, Found, Listing, Tree, one_per_split
from fsl_jax.data.readers.names import CONTAINERS, DATE, are_containers, class_name, split_of
from fsl_jax.errors import UserError, some

OMNIGLOT_PART = re.compile(r"images_(background|evaluation)\w*")
COUNTED_CLASS = re.compile(r"(character|char|letter|glyph|class)[-_ ]?\d+", re.IGNORECASE)
LEVELS = {  # of folders inside folders, those that name the class
    "outer": slice(1),
    "inner": slice(-1, None),
    "nested": slice(None),
}

Paths = dict[Path, tuple[str, ...]]  # each folder of images, and the names on the way to it


def find_split_folders(tree: Tree, level: str, usual: str) -> Iterator[Found]:
    """`{train,val,test}/<class>/`. A `level` is the user's choice; without one it is `usual`."""
    for folder in tree.files:
        children = tree.holding_images(folder)
        parts = [(tree.splits[c], c) for c in children if c in tree.splits]
        if len(parts) < 2 and len(children) > 1 and "train" not in dict(parts):
            continue  # class folders, with a `test` beside them
        if any(len(_class_folders(tree, part)) > 1 for _, part in parts):
            read = functools.partial(_read_splits, tree, parts, level, usual)
            yield Found(folder, "split folders", read)


def find_class_folders(
    tree: Tree, standard: Collection[str], level: str, usual: str
) -> Iterator[Found]:
    """Classes with no split. A benchmark's are known by their `standard` names."""
    homes = [f for f, below in tree.children.items() if any(c.name in standard for c in below)]
    # Examples may be of a single class, which is added to a classifier.
    for home in homes or [_unwrapped(tree, tree.root, CONTAINERS if usual == "outer" else ())]:
        if any(child not in tree.splits for child in tree.holding_images(home)):
            read = functools.partial(_read, tree, {UNSPLIT: home}, level, usual)
            yield Found(home, "class folders", read)


def _unwrapped(tree: Tree, home: Path, only: Collection[str] = ()) -> Path:
    """Go down through folders that are alone; if `only` has names, through none but those."""
    while len(below := tree.holding_images(home)) == 1 and (
        not only or below[0].name.lower() in only
    ):
        home = below[0]
    return home


def _class_folders(tree: Tree, home: Path) -> list[Path]:
    """On each way down from `home`, the first folder that itself holds images."""
    return [
        found
        for child in tree.holding_images(home)
        for found in ([child] if tree.own_images(child) else _class_folders(tree, child))
    ]


def _read_splits(tree: Tree, parts: list[tuple[str, Path]], level: str, usual: str) -> Listing:
    homes = {}
    for split, folder in one_per_split(p for p in parts if tree.holding_images(p[1])).items():
        home = _unwrapped(tree, folder)
        homes[split] = home if tree.holding_images(home) else home.parent  # it has one class
    listing = _read(tree, homes, level, usual)
    among_others = {name for own in listing.splits.values() if len(own) > 1 for name in own}
    for split, classes in list(listing.splits.items()):
        if among_others and classes.keys().isdisjoint(among_others):
            del listing.splits[split]  # such as test/images/, which are not sorted
    return listing


def _read(tree: Tree, homes: dict[str, Path], level: str, usual: str) -> Listing:
    listing, merged, empty = Listing({}), set(), []
    for split, home in homes.items():
        empty += [child.name for child in tree.children[home] if child not in tree.with_images]
        paths = _paths(tree, home, keep_dates=level in ("inner", "nested"))
        if not level:
            _refuse_two_readings(paths, usual)
        classes: Classes = {}
        omniglot_parts: dict[str, list[str]] = {}
        for folder, names in paths.items():
            name = "/".join(names[LEVELS[level or usual]])
            # Some of Omniglot's alphabets are in several of its sets.
            own = [part for part in folder.parts if OMNIGLOT_PART.fullmatch(part)]
            if omniglot_parts.setdefault(name, own) == own:
                if tree.holding_images(folder) or class_name(folder.name) != name.split("/")[-1]:
                    merged.add(name)
                classes.setdefault(name, []).extend(tree.images(folder))
        listing.splits[split] = classes
    if empty:
        listing.notes.append(f"Folders with no images in them are not classes: {some(empty, 3)}.")
    if merged:
        listing.notes.append(f"These classes include their subfolders: {some(sorted(merged), 3)}.")
    return listing


def _paths(tree: Tree, home: Path, keep_dates: bool) -> Paths:
    """Splits, Omniglot's sets, and dates inside a class are no part of its name."""
    tops = [child for child in tree.holding_images(home) if child not in tree.splits]
    ways = {
        folder: [class_name(part) for part in folder.relative_to(home).parts]
        for top in tops
        for folder in ([top] if tree.own_images(top) else _class_folders(tree, top))
    }
    inner = collections.Counter(name for names in ways.values() for name in set(names[1:]))
    dropped = {class_name(folder.name) for folder in tree.splits if home in folder.parents}
    dropped |= {name for name, count in inner.items() if split_of(name) and count > 1}
    if not keep_dates and 2 * sum(inner[n] for n in inner if DATE.fullmatch(n)) >= inner.total():
        dropped |= set(filter(DATE.fullmatch, inner))
    paths = {
        folder: [top, *(name for name in others if name not in dropped)]
        for folder, (top, *others) in ways.items()
    }
    return {
        folder: tuple(name for name in names if not OMNIGLOT_PART.fullmatch(name)) or tuple(names)
        for folder, names in paths.items()
    }


def _refuse_two_readings(paths: Paths, usual: str) -> None:
    """`site 1/cat` and `site 2/cat` are one class, and `apple/sick` and `pear/sick` are two."""
    nested = sorted({names for names in paths.values() if len(names) > 1})
    repeats = collections.Counter(names[-1] for names in nested)
    repeated = [n for n in nested if repeats[n[-1]] > 1 and not COUNTED_CLASS.fullmatch(n[-1])]
    repeating = len(repeats) > 1 and 2 * len(repeated) > len(set(paths.values()))
    in_batches = len(repeats) > 1 and are_containers([names[0] for names in paths.values()])
    if in_batches if usual == "outer" else repeating:
        readings = (
            f"  --config.data.labels={level} gives "
            + some(sorted({"/".join(names[part]) for names in paths.values()}), 4)
            for level, part in LEVELS.items()
        )
        raise UserError(
            "There are folders inside folders, and either level may be the classes. Choose:\n"
            + "\n".join(readings)
        )
