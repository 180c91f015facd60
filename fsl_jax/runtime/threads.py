"""Work that releases the GIL, such as decoding and reading, done ahead of its consumer."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

CORES = os.process_cpu_count() or 1


def map_ahead(function: Callable[[Any], Any], items: Iterable[Any], threads: int) -> Iterator[Any]:
    """`map`, in order, holding only a few results at a time."""
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, items, buffersize=threads + 1)
