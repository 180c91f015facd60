"""What `--support` and `--query` name. Each function also returns notes for the user."""

from collections.abc import Sequence
from pathlib import Path

from fsl_jax.classifier.support import LOOKED_FOR, Labelled, in_folder
from fsl_jax.cli.predict import table
from fsl_jax.data.readers import files
from fsl_jax.data.readers.names import class_name
from fsl_jax.errors import UserError


def support(path: Path, labels: str) -> tuple[Labelled, list[str]]:
    """The examples in a folder or a table. `labels` is the option `data.labels`."""
    if path.is_dir():
        return in_folder(path, labels)
    if not path.exists():
        raise UserError(f"There is no folder or table {path.resolve()}.")
    if path.suffix.lower() not in files.TABLES:
        raise UserError(f'{path} is no folder, and no table that is read. Save it as "CSV UTF-8".')
    examples, notes = table.read(path) or in_folder(path.parent, str(path.absolute()))
    if not examples:
        raise UserError(f"No photo in {path} has a label.")
    return examples, notes


def queries(given: Sequence[Path]) -> tuple[dict[Path, str], list[str]]:
    """Each photo, once, and the name of its top folder under the path that led to it."""
    found: dict[Path, tuple[Path, str]] = {}
    notes = []
    for query in given:
        if not query.exists():
            raise UserError(f"There is no photo or folder {query.resolve()}.")
        paths = [query]
        if query.is_dir():
            every = files.find_files(query)
            unread = files.count_unread(path.name for path in every)
            if not (paths := [path for path in every if files.is_image(path.name)]):
                raise UserError(
                    f"{query.resolve()} holds no images. {LOOKED_FOR} {''.join(unread)}".strip()
                )
            notes += [f"In {query}: {note}" for note in unread]
        for path in paths:
            top = "".join(path.relative_to(query).parts[:-1][:1])
            found.setdefault(path.absolute(), (path, class_name(top)))
    return dict(found.values()), notes
