"""The allocator, and running out of memory in words that a user can act on."""

import contextlib
import ctypes
import platform
import re
import threading
from collections.abc import Iterator

import psutil

from fsl_jax.errors import UserError
from fsl_jax.runtime.sharing import shared

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
_KEEPING = {_M_ARENA_MAX: 1, _M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1}
# Once set, glibc no longer adapts its thresholds. These are the ones that it adapts to in a program
# with large arrays. The number of arenas cannot be raised again.
_USUAL = {_M_MMAP_MAX: 65_536, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}
GROWTH_BYTES, WATCH_SECONDS = 2**26, 0.02

_for_good = threading.Event()  # whether the user has asked that memory be kept


def reuse_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel. Call it before JAX starts threads.

    XLA's CPU backend allocates its scratch space anew at each call, and the page faults cost
    about as much as a small network's arithmetic.
    """
    _for_good.set()
    _set_allocator(_KEEPING)


@shared
def reusing_freed_memory() -> Iterator[None]:
    """As `reuse_freed_memory` for a while, keeping no more than the work needs at once."""
    if not _set_allocator(_KEEPING):
        yield
        return
    done = threading.Event()
    threading.Thread(target=_release_strays, args=(done,), daemon=True).start()
    yield
    done.set()
    if not _for_good.is_set():
        _set_allocator(_USUAL)
        ctypes.CDLL(None).malloc_trim(0)


def _set_allocator(settings: dict[int, int]) -> bool:
    if is_glibc := platform.libc_ver()[0] == "glibc":
        for setting in settings.items():
            ctypes.CDLL(None).mallopt(*setting)
    return is_glibc


def _release_strays(done: threading.Event) -> None:
    """Whenever the process grows past its highest size, return the free blocks to the kernel.

    glibc often cannot put an aligned block where the same block just was (its bug 14581). Left
    alone, a process ends up with four or five copies of a step's scratch space.
    """
    process, highest = psutil.Process(), 0
    while not done.wait(WATCH_SECONDS):
        if (before := process.memory_info().rss) > highest + GROWTH_BYTES:
            ctypes.CDLL(None).malloc_trim(0)
            after = process.memory_info().rss
            # Work that keeps coming back for what was released is soon allowed to keep it.
            highest = max(highest + max(before - after, 0) // 8, after)


def ran_out(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(
        re.search("RESOURCE_EXHAUSTED|[Oo]ut of memory", str(error))
    )


@contextlib.contextmanager
def memory_advice(settings: str) -> Iterator[None]:
    """XLA reports a full device with pages of buffers. Name the `settings` that help instead."""
    try:
        yield
    except UserError:
        raise
    except (RuntimeError, ValueError, MemoryError) as error:  # JAX raises either of the first two
        if not ran_out(error):
            raise
        gist = str(error).partition("\n")[0][:200].rstrip(".") or "on the host"
        raise UserError(f"Memory ran out ({gist}). {settings}") from error
