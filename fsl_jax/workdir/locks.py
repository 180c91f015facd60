"""One job at a time in a run's directory. Neither kind of lock outlives a killed job.

Each yields a function to call before writing, which raises if the lock has been lost.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import fsspec

from fsl_jax.errors import UserError
from fsl_jax.runtime.console import say

LOCK = ".lock"
RENEW_SECONDS = 10.0  # Cloud Storage allows one write a second to an object
STALE_RENEWALS = 3  # a lease that misses this many has no living holder


def _busy(directory: str) -> UserError:
    return UserError(
        f"Another process is working in {directory}. Wait for it, or choose another --workdir."
    )


@contextlib.contextmanager
def file_lock(directory: str) -> Iterator[Callable[[], None]]:
    """Lock a local directory. The kernel drops the lock when its process ends."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(Path(directory, LOCK), timeout=0).acquire()
    except filelock.Timeout:
        raise _busy(directory) from None
    with lock:
        yield lambda: None


@contextlib.contextmanager
def lease(directory: str) -> Iterator[Callable[[], None]]:
    """A bucket has no locks, so the holder keeps rewriting an object. No clocks need to agree."""
    bucket, path = fsspec.core.url_to_fs(f"{directory}/{LOCK}")
    holder = secrets.token_hex().encode()
    released, lost = threading.Event(), threading.Event()

    def write(mode: str) -> None:
        bucket.pipe_file(path, holder + secrets.token_hex().encode(), mode=mode)

    def is_ours() -> bool:
        return _read(bucket, path).startswith(holder)

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with contextlib.suppress(Exception):  # an outage: try again at the next renewal
                if not is_ours():
                    lost.set()
                    return
                write("overwrite")

    def check() -> None:
        if lost.is_set():
            raise _busy(directory)

    _remove_stale(bucket, path, directory)
    try:
        write("create")
    except FileExistsError:
        raise _busy(directory) from None
    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield check
    finally:
        released.set()
        renewing.join()
        if is_ours():
            bucket.rm_file(path)


def _read(bucket: Any, path: str) -> bytes:
    try:
        return bytes(bucket.cat_file(path))
    except FileNotFoundError:
        return b""


def _remove_stale(bucket: Any, path: str, directory: str) -> None:
    if not (found := _read(bucket, path)):
        return
    say(f"{directory} is locked. Checking whether the job that locked it is alive.")
    for _ in range(STALE_RENEWALS):
        time.sleep(RENEW_SECONDS)
        if not (now := _read(bucket, path)):
            return
        if now != found:
            raise _busy(directory)
    bucket.rm_file(path)
