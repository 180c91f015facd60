"""Many calls of one program, without the device waiting between them."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from fsl_jax.runtime import devices, parallel
from fsl_jax.runtime.threads import CORES, map_ahead

MOST_CALLS, MOST_SCRATCH_BYTES = 8, 2**30  # at once on a CPU


def overlapped[T](
    program: parallel.Mapped, whole: Any, items: Iterable[tuple[T, Any]]
) -> Iterator[tuple[T, Any]]:
    """Each (label, share) -> (label, `program(whole, share)` on the host), in order.

    An accelerator has the next call queued while the host reads this one. A CPU takes a call on
    each core, since XLA leaves many small operations to a single one.
    """

    def start(item: tuple[T, Any]) -> tuple[T, Any]:
        return item[0], program(whole, item[1])

    def finish(started: Any) -> tuple[T, Any]:
        return started[0], jax.device_get(started[1])

    items = iter(items)
    if not _one_cpu():
        queued = itertools.pairwise(itertools.chain(map(start, items), [None]))
        yield from (finish(started) for started, _ in queued)
        return
    yield from map(finish, map(start, itertools.islice(items, 1)))  # alone, to compile once
    for second in itertools.islice(items, 1):
        threads = calls_at_once(program.compiled(whole, second[1]))
        rest = itertools.chain([second], items)
        yield from map_ahead(lambda item: finish(start(item)), rest, threads)


def _one_cpu() -> bool:
    """Several devices must meet in the same order, and so take no calls side by side."""
    return devices.on_cpu() and jax.device_count() == 1


def calls_at_once(compiled: Any) -> int:
    """A library's routine, such as LAPACK's, holds one of XLA's threads while it waits for others.

    With such a call on every core, all would wait for ever.
    """
    if not _one_cpu() or re.search(r'custom_call_target="(?!TopK)| fft\(', compiled.as_text()):
        return 1
    scratch = compiled.memory_analysis().temp_size_in_bytes
    return int(np.clip(MOST_SCRATCH_BYTES // max(scratch, 1), 1, min(CORES, MOST_CALLS)))
