"""Rows of a table for a pmapped function, whether or not the table fits on the device."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from fsl_jax.data.threads import map_ahead
from fsl_jax.runtime import parallel
from fsl_jax.types import positions

THREADS = 2


class Rows(NamedTuple):
    table: Any
    index: Any

    def take(self) -> Any:
        """Inside pmap: this device's rows."""
        return jax.tree.map(
            lambda x: x.at[self.index].get(mode="promise_in_bounds", wrap_negative_indices=False),
            self.table,
        )


class Feed:
    """A small table sits on every device. Of a large one, each call gets just the rows it needs.

    The table is an array, or a pytree of arrays with equally many rows.
    """

    def __init__(self, table: Any, resident_bytes: float) -> None:
        self.row_bytes, self.positions = row_bytes(table), positions(table, 1)
        self.streams = sum(leaf.nbytes for leaf in jax.tree.leaves(table)) > resident_bytes
        self._table = table if self.streams else parallel.share_whole(table)

    def rows(self, index: np.ndarray) -> Rows:
        """Divide the first axis of `index` among the devices."""
        index = parallel.divide(index)
        if not self.streams:
            return Rows(self._table, index)
        batch = jax.tree.map(lambda x: np.take(x, index.reshape(len(index), -1), 0), self._table)
        in_order = np.arange(index[0].size, dtype=np.int32).reshape(index.shape[1:])
        return Rows(parallel.place(batch), parallel.to_each(in_order))

    def map(self, fetch: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """`fetch` of each item, in order. When streaming, a thread reads ahead of the device."""
        return map_ahead(fetch, items, THREADS) if self.streams else map(fetch, items)


def row_bytes(table: Any) -> int:
    return sum(math.prod(leaf.shape[1:]) * leaf.dtype.itemsize for leaf in jax.tree.leaves(table))
