"""Process-wide settings: caches, the allocator, and what suits the device."""

import ctypes
import os
import platform
import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import platformdirs

from fsl_jax.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def cache_dir() -> Path:
    return Path(os.environ.get("FSL_JAX_CACHE") or platformdirs.user_cache_dir("fsl_jax"))


def check_disk(folder: Path, needed_bytes: int, work: str) -> None:
    """`folder` is in the cache."""
    if needed_bytes > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"{work} needs {needed_bytes / 1e9:,.1f} GB in {cache_dir()}, which has "
            f"{free / 1e9:,.1f} GB free. Make room, or set FSL_JAX_CACHE to a larger disk."
        )


def use_compilation_cache() -> None:
    """Keep compiled programs between runs, unless the user has set up JAX's cache already."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_dir() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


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


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def compute_dtype(precision: str) -> Any:
    if precision == "auto":
        return jnp.float32 if on_cpu() else jnp.bfloat16
    return jnp.dtype(precision).type


def working_bytes() -> int:
    """How much one call should touch: a CPU is fastest in its cache, an accelerator when full."""
    return 2**24 if on_cpu() else 2**30


def resident_bytes(gigabytes: float) -> float:
    """The size up to which a table is kept on the device. 0 gigabytes means: by its memory."""
    if gigabytes:
        return gigabytes * 1e9
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 6e9) / 4


def describe_devices() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"
