"""The error that a user can cure, and helpers to word it."""

import contextlib
import difflib
import errno
from collections.abc import Collection, Iterable, Iterator

READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)


class UserError(ValueError):
    """A mistake that a user can cure. The command line prints it without a traceback."""


@contextlib.contextmanager
def naming(path: object) -> Iterator[None]:
    """The system's errors in writing, such as a full disk, name no file. Within it, they do."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


def check_choice(what: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        hint, listed = suggest(value, choices), ", ".join(filter(None, choices))
        raise UserError(f"Unknown {what} {value!r}.{hint} Choose from: {listed}.")


def suggest(word: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def some(items: Iterable[object], most: int = 8) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
