"""Rows of a table for a pmapped function, whether or not the table fits on the device."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import flax.struct
import jax
import numpy as np

from fsl_jax.runtime import parallel
from fsl_jax.runtime.threads import map_ahead
from fsl_jax.types import positions

THREADS = 2


class Rows(flax.struct.PyTreeNode):
    """Some rows of a table. Its arrays are flat, since a TPU pads a short last axis many times."""

    columns: list[Any]  # each [rows, values]
    index: Any
    layout: tuple[Any, tuple[tuple[int, ...], ...]] = flax.struct.field(pytree_node=False)

    def take(self) -> Any:
        """Inside pmap: this device's rows, in the table's own shapes."""
        structure, shapes = self.layout
        taken = (
            x.at[self.index].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for x in self.columns
        )
        pairs = zip(taken, shapes, strict=True)
        return structure.unflatten(x.reshape(*self.index.shape, *shape) for x, shape in pairs)


class Feed:
    """A small table sits on every device. Of a large one, each call gets just the rows it needs.

    The table is an array, or a pytree of arrays with equally many rows.
    """

    def __init__(self, table: Any, resident_bytes: float) -> None:
        self.row_bytes, self.positions = row_bytes(table), positions(table, 1)
        leaves, structure = jax.tree.flatten(table)
        self._layout = structure, tuple(leaf.shape[1:] for leaf in leaves)
        columns = [leaf.reshape(len(leaf), -1) for leaf in leaves]
        self.streams = sum(column.nbytes for column in columns) > resident_bytes
        self._columns = columns if self.streams else parallel.share_whole(columns)

    def rows(self, index: np.ndarray) -> Rows:
        """Divide the first axis of `index` among the devices."""
        index = parallel.divide(index)
        if not self.streams:
            return Rows(self._columns, index, self._layout)
        batch = [np.take(x, index.reshape(len(index), -1), 0) for x in self._columns]
        in_order = np.arange(index[0].size, dtype=np.int32).reshape(index.shape[1:])
        return Rows(parallel.place(batch), parallel.to_each(in_order), self._layout)

    def map(self, fetch: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """`fetch` of each item, in order. When streaming, a thread reads ahead of the device."""
        return map_ahead(fetch, items, THREADS) if self.streams else map(fetch, items)


def row_bytes(table: Any) -> int:
    return sum(math.prod(leaf.shape[1:]) * leaf.dtype.itemsize for leaf in jax.tree.leaves(table))
