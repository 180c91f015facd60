"""Every use of pmap and jax.distributed.

A mapped function takes two arguments: one that every device holds whole, and one with a share for
each device. Work is padded to a multiple of the device count, so any count divides any step.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

DEVICES = "devices"  # the name of pmap's axis


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Join a job of several processes. What is None is read from Cloud TPU, Slurm or Open MPI."""
    if coordinator is None:
        jax.distributed.initialize(num_processes=processes, process_id=process_id)
        return
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method=None if None in (processes, process_id) else "deactivate",
        coordinator_bind_address=coordinator,  # the default is every interface
    )


def is_leader() -> bool:
    """Whether this is the one process that prints, and writes logs and results."""
    return jax.process_index() == 0


def on_any_process(flag: bool) -> bool:
    """Every process must call this at the same point, so it is also a barrier."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.array(flag)).any())


def pmap(function: Callable[[Any, Any], Any], donate: bool = False) -> Any:
    """Map `function(whole, share)`. It must return the same values on every device."""
    # The share is wrapped because pmap matches a flat `in_axes` to leaves, not arguments, whenever
    # their numbers happen to agree, as they do for a head with no variables.
    mapped = jax.pmap(
        lambda whole, shares: function(whole, *shares),
        DEVICES,
        in_axes=(None, (0,)),
        out_axes=None,
        donate_argnums=(0,) if donate else (),
    )
    return lambda whole, share: mapped(whole, (share,))


def _sharding(*axes: str) -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.local_devices()), (DEVICES,)), PartitionSpec(*axes))


def replicate(tree: Any) -> Any:
    """Place pmap's first argument. Left on the host, a state would make its step compile twice."""
    return jax.device_put(tree, _sharding())


def place(shares: Any) -> Any:
    """Place pmap's second argument, whose leaves are [local devices, ...]."""
    return jax.device_put(shares, _sharding(DEVICES))


def to_each(array: np.ndarray) -> np.ndarray:
    """The whole array as each local device's share."""
    return np.broadcast_to(array, (jax.local_device_count(), *array.shape))


def share_size(count: int) -> int:
    return -(-count // jax.device_count())


def divide(array: np.ndarray) -> np.ndarray:
    """[count, ...] -> this process's [local devices, share, ...], padded with the last row."""
    rows = np.arange(jax.device_count() * share_size(len(array)))
    rows = rows.reshape(jax.process_count(), jax.local_device_count(), -1)[jax.process_index()]
    return array[np.minimum(rows, len(array) - 1)]


def my_share(count: int) -> tuple[Array, Array | None]:
    """Inside pmap: which of `count` items `divide` gives this device, and which are no padding."""
    size = share_size(count)
    items = lax.axis_index(DEVICES) * size + np.arange(size)
    return items.clip(max=count - 1), items < count if count % jax.device_count() else None


def gather(shares: Any) -> Any:
    """Inside pmap: all devices' shares, joined along the first axis."""
    return lax.all_gather(shares, DEVICES, tiled=True)


def total(tree: Any) -> Any:
    """Inside pmap: the sum over devices."""
    return lax.psum(tree, DEVICES)
