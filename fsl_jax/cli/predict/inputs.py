"""What `--support` and `--query` name. Each function also returns notes for the user."""

import shlex
from pathlib import Path

from fsl_jax.data.readers import files, labelled, unused
from fsl_jax.data.readers.listing import UNSPLIT, Tree, pool
from fsl_jax.errors import UserError, some

LOOKED_FOR = f"These count, at any depth: {' '.join(files.EXTENSIONS)}."


def support(folder: Path, labels: str) -> tuple[dict[str, list[Path]], list[str]]:
    """Each class's examples. `labels` is the option `data.labels`."""
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder.resolve()}.")
    tree = Tree(folder.absolute(), folder.absolute())
    listing = (found := labelled.find(tree, labels, "outer")) and found.read()
    if listing and listing.faults:
        raise UserError(f"Examples are missing: {some(listing.faults, 3)}")
    if not listing or not any(listing.splits.values()):
        seen = [name for names in tree.files.values() for name in names]
        empty = some(name for name in seen if name.lower().endswith(files.TABLES))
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
    paths = {name: [Path(str(file)) for file in classes[name]] for name in sorted(classes)}
    return paths, listing.notes + unused.notes(tree, listing)


def queries(query: Path) -> tuple[list[Path], list[str]]:
    if not query.exists():
        raise UserError(f"There is no photo or folder {query.resolve()}.")
    if not query.is_dir():
        return [query], []
    every = files.find_files(query)
    unread = files.count_unread(path.name for path in every)
    if not (paths := [path for path in every if files.is_image(path.name)]):
        raise UserError(
            f"{query.resolve()} holds no images. {LOOKED_FOR} {''.join(unread)}".strip()
        )
    return paths, [f"In {query}: {note}" for note in unread]
