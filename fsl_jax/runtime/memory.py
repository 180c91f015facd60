"""The allocator, and running out of memory in words that a user can act on."""

import contextlib
import ctypes
import platform
import re
from collections.abc import Iterator

from fsl_jax.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def reuse_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel. Call it before JAX starts threads.

    XLA's CPU backend allocates its scratch space anew at each call, and the page faults cost
    about as much as a small network's arithmetic.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextlib.contextmanager
def memory_advice(settings: str) -> Iterator[None]:
    """XLA reports a full device with pages of buffers. Name the `settings` that help instead."""
    try:
        yield
    except UserError:
        raise
    except (RuntimeError, ValueError, MemoryError) as error:  # JAX raises either of the first two
        if not isinstance(error, MemoryError) and not re.search(
            "RESOURCE_EXHAUSTED|[Oo]ut of memory", str(error)
        ):
            raise
        gist = str(error).partition("\n")[0][:200].rstrip(".") or "on the host"
        raise UserError(f"Memory ran out ({gist}). {settings}") from error
