"""The error that a user can cure, and helpers to word it."""

import difflib
from collections.abc import Collection, Iterable


class UserError(ValueError):
    """A mistake that a user can cure. The command line prints it without a traceback."""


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
