"""What the program prints. In a job of several processes only the leader prints."""

import io
import sys
from typing import Any

from tqdm import tqdm

from fsl_jax.runtime import parallel


def say(message: str = "") -> None:
    if parallel.is_leader():
        tqdm.write(message)
        sys.stdout.flush()


class _LogLines(io.TextIOBase):
    """Standard error, with a line for each state of a bar in place of carriage returns."""

    def write(self, text: str) -> int:
        if line := text.strip().removesuffix("\x1b[A"):  # a nested bar moves the cursor up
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
