"""Notes that name the images, tables and other files which a listing leaves out."""

from collections.abc import Iterator
from pathlib import Path

from fsl_jax.data.readers import lists
from fsl_jax.data.readers.files import OTHER_TABLES, count_unread, is_image
from fsl_jax.data.readers.index import Index
from fsl_jax.data.readers.listing import Listing, Tree, pool
from fsl_jax.data.readers.names import split_in
from fsl_jax.errors import some


def notes(tree: Tree, listing: Listing) -> list[str]:
    rows = (row for own in pool(listing.splits.values()).values() for row in own)
    used, found = {row for row in rows if isinstance(row, str)}, []
    if images := list(_images(tree, used)):
        found.append(f"These images are not used: {some(images)}.")
    if not used:  # the images are packed, and the other files are theirs
        return found
    others = [at / name for at, names in tree.files.items() for name in names if not is_image(name)]
    tables = [*_tables(tree, listing), *(p for p in others if p.suffix.lower() in OTHER_TABLES)]
    if tables:
        found.append(f"These tables or lists are not used: {some(map(tree.name, tables))}.")
    return found + count_unread(path.name for path in others)


def _images(tree: Tree, used: set[str]) -> Iterator[str]:
    """A folder of which nothing is used stands for all that is in it."""
    homes = map(Path, {file.rpartition("/")[0] for file in used})
    partly = {tree.root} | {above for home in homes for above in (home, *home.parents)}

    def left_out(folder: Path) -> Iterator[str]:
        if folder not in partly:
            yield f"{tree.name(folder)}/ ({len(tree.images(folder)):,})"
            return
        if files := [tree.name(file) for file in tree.own_images(folder) if file not in used]:
            yield files[0] + f" and {len(files) - 1:,} beside it" * (len(files) > 1)
        for child in tree.holding_images(folder):
            yield from left_out(child)

    return left_out(tree.root)


def _tables(tree: Tree, listing: Listing) -> Iterator[Path]:
    """A text file counts only if it looks like a list."""
    index = Index(tree)
    for path in lists.candidates(tree):
        is_table = path.suffix.lower() != ".txt" or split_in(path.stem)
        if path not in listing.tables and (is_table or lists.mentions_images(path, index)):
            yield path
