"""What the program prints. In a job of several processes only the leader prints."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from tqdm import tqdm

from fsl_jax.runtime import parallel


def say(message: str = "") -> None:
    if parallel.is_leader():
        with reader_may_leave(sys.stdout):
            tqdm.write(message)
            sys.stdout.flush()


@contextlib.contextmanager
def reader_may_leave(stream: TextIO) -> Iterator[None]:
    """As `| head` does. The work goes on, and still writes its files."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _LogLines(io.TextIOBase):
    """Standard error, with a line for each state of a bar in place of carriage returns."""

    def write(self, text: str) -> int:
        if line := text.strip().removesuffix("\x1b[A"):  # a nested bar moves the cursor up
            with reader_may_leave(sys.stderr):
                print(line, file=sys.stderr, flush=True)
        return len(text)


def progress(label: str, total: int, unit: str, done: int = 0, keep: bool = False) -> Any:
    """A bar with the time left. In a log file it is written rarely, and only for long work."""
    terminal = sys.stderr.isatty()
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        file=sys.stderr if terminal else _LogLines(),
        leave=keep,
        delay=0 if keep else 1 if terminal else 30,
        mininterval=0.2 if terminal else 30,
        maxinterval=30,
        dynamic_ncols=True,
        disable=not parallel.is_leader(),
    )
