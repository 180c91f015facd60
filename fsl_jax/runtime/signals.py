"""SIGTERM and Ctrl-C: they end the program at once, except in training, which saves first."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn


class Stopped(KeyboardInterrupt):
    """A signal ended the work. `saved` says what was kept."""

    def __init__(self, number: int, saved: str = "") -> None:
        name = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        super().__init__(f"Stopped by {name}. {saved}".strip())
        self.status = 128 + number  # as a shell reports it


def note_progress() -> None:
    """Something has been saved. A launcher that asks for this sign starts the job again."""
    if path := os.environ.get("FSL_JAX_PROGRESS"):
        Path(path).touch()


@contextlib.contextmanager
def _handled(handler: Callable[[int, Any], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()  # no other gets signals
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)


def raised() -> contextlib.AbstractContextManager[None]:
    """Within it a signal raises `Stopped`, so that locks and temporary files are cleaned up."""

    def stop(number: int, frame: Any) -> NoReturn:
        raise Stopped(number)

    return _handled(stop)


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], int]]:
    """Within it a signal is only noted. Yields a function that gives its number, or 0.

    A second Ctrl-C does not wait. A second SIGTERM does: launchers often send it twice.
    """
    noted = 0

    def note(number: int, frame: Any) -> None:
        nonlocal noted
        if noted and number == signal.SIGINT:
            raise Stopped(number)
        noted = number

    with _handled(note):
        yield lambda: noted
