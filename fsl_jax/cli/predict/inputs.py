"""What `--query` names."""

from collections.abc import Sequence
from pathlib import Path

from fsl_jax.classifier.support import LOOKED_FOR
from fsl_jax.data.readers import files
from fsl_jax.data.readers.names import class_name
from fsl_jax.errors import UserError


def queries(given: Sequence[Path]) -> tuple[dict[Path, str], list[str]]:
    """Each photo, once, and the name of its top folder under the path that led to it; and notes."""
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
