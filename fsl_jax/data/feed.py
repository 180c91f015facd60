"""Rows of a table for a pmapped function, whether or not the table fits on the device."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from fsl_jax import parallel
from fsl_jax.data.threads import map_ahead

THREADS = 2


class Rows(NamedTuple):
    table: Any
    index: Any

    def take(self) -> Array:
        """Inside pmap: this device's rows."""
        return self.table.at[self.index].get(mode="promise_in_bounds", wrap_negative_indices=False)


class Feed:
    """A small table sits on every device. Of a large one, each call gets just the rows it needs."""

    def __init__(self, table: np.ndarray, resident_bytes: float) -> None:
        self.row_shape, self.dtype = table.shape[1:], table.dtype
        self.streams = table.nbytes > resident_bytes
        self._table = table if self.streams else parallel.place(parallel.to_each(table))

    def rows(self, index: np.ndarray) -> Rows:
        """Divide the first axis of `index` among the devices."""
        index = parallel.divide(index)
        if not self.streams:
            return Rows(self._table, index)
        batch = np.take(self._table, index.reshape(len(index), -1), axis=0)
        in_order = np.arange(index[0].size, dtype=np.int32).reshape(index.shape[1:])
        return Rows(parallel.place(batch), parallel.to_each(in_order))

    def map(self, fetch: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """`fetch` of each item, in order. When streaming, a thread reads ahead of the device."""
        return map_ahead(fetch, items, THREADS) if self.streams else map(fetch, items)
