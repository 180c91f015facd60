"""What the program prints. In a job of several processes only the leader prints."""

import sys
from typing import Any

from tqdm import tqdm

from fsl_jax import parallel


def say(message: str = "") -> None:
    if parallel.is_leader():
        tqdm.write(message)
        sys.stdout.flush()


def progress(label: str, total: int, unit: str, done: int = 0, keep: bool = False) -> Any:
    """A bar with the time left. In a log file it is written rarely, and only for long work."""
    terminal = sys.stderr.isatty()
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        leave=keep,
        delay=0 if keep else 1 if terminal else 30,
        mininterval=0.2 if terminal else 30,
        maxinterval=30,
        dynamic_ncols=True,
        disable=not parallel.is_leader(),
    )
