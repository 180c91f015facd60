"""Where decoded images and compiled programs are kept between runs."""

import contextlib
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from fsl_jax.errors import UserError
from fsl_jax.runtime.sharing import shared

_FOLDER, _LEAST_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"


def cache_dir() -> Path:
    return Path(os.environ.get("FSL_JAX_CACHE") or platformdirs.user_cache_dir("fsl_jax"))


def writable(folder: Path) -> Path | None:
    """The folder, made if need be. None if nothing can be written in it."""
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


def check_disk(folder: Path, needed_bytes: int, work: str) -> None:
    """Refuse `work` that needs more room than the cache's `folder` has."""
    if needed_bytes > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"{work} needs {needed_bytes / 1e9:,.1f} GB in {cache_dir()}, which has "
            f"{free / 1e9:,.1f} GB free. Make room, or set FSL_JAX_CACHE to a larger disk."
        )


@shared
def compilation_cache() -> Iterator[None]:
    """Within it, compiled programs are kept between runs. A user's own JAX cache is left alone."""
    before = {name: jax.config.values[name] for name in (_FOLDER, _LEAST_SECONDS)}
    folder = cache_dir() / "compiled"
    if ours := before[_FOLDER] is None and (writable(folder) or folder.is_dir()):
        # A cache that is read-only gets no program, since none takes long enough.
        _configure({_FOLDER: str(folder), _LEAST_SECONDS: 0 if writable(folder) else math.inf})
    yield
    if ours:
        _configure(before)


def _configure(values: dict[str, Any]) -> None:
    for name, value in values.items():
        jax.config.update(name, value)
    reset_cache()  # JAX looks at those values only once
