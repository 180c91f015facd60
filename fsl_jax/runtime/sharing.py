"""Changes to the whole process, which nested and concurrent calls have in common."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


def shared(change: Callable[[], Iterator[None]]) -> Callable[[], Any]:
    """As `contextmanager`, but only the first caller in makes the change. The last undoes it."""
    lock, undo, callers = threading.Lock(), contextlib.ExitStack(), 0

    @contextlib.contextmanager
    @functools.wraps(change)
    def within() -> Iterator[None]:
        nonlocal callers
        with lock:
            if not callers:
                undo.enter_context(contextlib.contextmanager(change)())
            callers += 1
        try:
            yield
        finally:
            with lock:
                callers -= 1
                if not callers:
                    undo.close()

    return within
