"""A folder of examples -> its photos and their labels."""

import shlex
from pathlib import Path

from fsl_jax.data.readers import files, labelled, unused
from fsl_jax.data.readers.listing import UNSPLIT, Tree, pool
from fsl_jax.data.readers.names import MEANT_AS_LABELS, class_name
from fsl_jax.errors import UserError, some

LOOKED_FOR = f"These count, at any depth: {' '.join(files.EXTENSIONS)}."

Labelled = list[tuple[Path, str]]


def in_folder(folder: Path, labels: str = "") -> tuple[Labelled, list[str]]:
    """Also notes for the user. `labels` is the option `data.labels`. A flat folder is one class."""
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
