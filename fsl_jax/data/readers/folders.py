"""Datasets with a folder for each class."""

import functools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from fsl_jax.data.readers.images import class_name
from fsl_jax.data.readers.listing import (
    UNSPLIT,
    Classes,
    Found,
    Listing,
    Tree,
    one_per_split,
    split_of,
)
from fsl_jax.errors import some

OMNIGLOT_PART = re.compile(r"images_(background|evaluation)\w*")


def find_split_folders(tree: Tree) -> Iterator[Found]:
    """`{train,val,test}/<class>/`, under any of the splits' names."""
    for folder, children in tree.children.items():
        parts = [(s, c) for c in children if (s := split_of(c.name)) and c in tree.with_images]
        # Classes may be called `train` and `base` too, but they hold no classes in turn.
        if len(parts) > 1 and any(len(_class_folders(tree, part)) > 1 for _, part in parts):
            yield Found(folder, "split folders", functools.partial(_read_splits, tree, parts))


def find_class_folders(tree: Tree, standard: Collection[str]) -> Iterator[Found]:
    """Classes with no split. A benchmark's are known by their `standard` names."""
    homes = [f for f, below in tree.children.items() if any(c.name in standard for c in below)]
    if not homes:
        home = tree.root
        while len(below := [c for c in tree.children[home] if c in tree.with_images]) == 1:
            home = below[0]
        homes = [home] if below else []
    for home in homes:
        yield Found(home, "class folders", functools.partial(_read, tree, {UNSPLIT: home}))


def _class_folders(tree: Tree, home: Path) -> list[Path]:
    """On each way down from `home`, the first folder that itself holds images."""
    return [
        found
        for child in tree.children[home]
        for found in ([child] if tree.own_images(child) else _class_folders(tree, child))
    ]


def _read_splits(tree: Tree, parts: list[tuple[str, Path]]) -> Listing:
    return _read(tree, one_per_split(parts))


def _read(tree: Tree, homes: dict[str, Path]) -> Listing:
    listing, loose, merged, empty = Listing({}), [], [], []
    for split, home in homes.items():
        loose += tree.own_images(home)
        empty += [child.name for child in tree.children[home] if child not in tree.with_images]
        classes: Classes = {}
        for folder in _class_folders(tree, home):
            parts = folder.relative_to(home).parts
            # Omniglot's sets are no part of a class's name, and some alphabets are in several.
            name = class_name("/".join(p for p in parts if not OMNIGLOT_PART.fullmatch(p)))
            classes.setdefault(name, list(tree.images(folder)))
            if tree.with_images.intersection(tree.children[folder]):
                merged.append(name)
        listing.splits[split] = classes
    if empty:
        listing.notes.append(f"Folders with no images in them are not classes: {some(empty, 3)}.")
    if loose:
        listing.notes.append(f"Images outside the class folders are not used: {some(loose, 3)}.")
    if tables := [name for name in tree.files[tree.root] if name.lower().endswith(".csv")]:
        listing.notes.append(f"The folders give the classes, and {some(tables, 3)} is not used.")
    if merged:
        listing.notes.append(f"These classes include their subfolders: {some(merged, 3)}.")
    return listing
