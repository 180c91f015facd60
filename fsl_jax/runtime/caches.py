"""Where decoded images and compiled programs are kept between runs."""

import os
import shutil
from pathlib import Path

import jax
import platformdirs

from fsl_jax.errors import UserError


def cache_dir() -> Path:
    return Path(os.environ.get("FSL_JAX_CACHE") or platformdirs.user_cache_dir("fsl_jax"))


def check_disk(folder: Path, needed_bytes: int, work: str) -> None:
    """Refuse `work` that needs more room than the cache's `folder` has."""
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
