"""Timing, each measurement in a process of its own so that memory and threads are its alone."""

import dataclasses
import multiprocessing
import os
import pkgutil
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import forkserver
from typing import Any
from unittest import mock

import numpy as np
import psutil


@dataclasses.dataclass
class Timing:
    seconds: list[float]  # each repeat, for the row's whole work, compilation apart
    compile_seconds: float = 0.0
    extrapolated: bool = False  # from a part of the work
    peak_bytes: int | None = None  # on the accelerator; on a CPU, what the process grew by
    flops: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def summary(self) -> dict[str, Any]:
        return {
            "median_seconds": self.median,
            "spread_seconds": [min(self.seconds), max(self.seconds)],
            "repeats": len(self.seconds),
            "compile_seconds": self.compile_seconds,
            "extrapolated": self.extrapolated,
            "peak_gb": None if self.peak_bytes is None else self.peak_bytes / 1e9,
        }


def repeat(work: Callable[[], Any], budget: float, scale: float = 1.0) -> Timing:
    """Time `work` after a first call, at least 3 times and for `budget` seconds.

    `work` must wait for its device. The row's whole work is `scale` times as much.
    """
    first = seconds(work)
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        times.append(seconds(work))
    warm_up = max(first - statistics.median(times), 0)
    return Timing([scale * t for t in times], warm_up, extrapolated=scale > 1)


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def isolated(function: Callable[..., Any] | str, *arguments: Any) -> Any:
    """Call a function, or the one named `module:function`, in a new process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["fsl_jax.experiment", "torch", "torchvision", "easyfsl.methods"]
    )
    # The command line limits glibc's arenas before it imports anything. So must the server.
    with mock.patch.dict(os.environ, MALLOC_ARENA_MAX="1"):
        forkserver.ensure_running()
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_with_peak_memory, function, *arguments).result()


def _with_peak_memory(function: Any, *arguments: Any) -> Any:
    function = pkgutil.resolve_name(function) if isinstance(function, str) else function
    before = psutil.Process().memory_info().rss
    result = function(*arguments)
    if isinstance(result, Timing) and result.peak_bytes is None:
        result.peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return result


def check_agreement(what: str, ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> None:
    """A timing means nothing unless both sides compute the same thing."""
    error = np.abs(ours - theirs).max() / np.abs(ours).max()
    if not error <= tolerance:
        raise AssertionError(f"{what} differ by {error:.2g} of their size; {tolerance} is allowed")
