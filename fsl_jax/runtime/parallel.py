"""Every use of pmap and jax.distributed.

A mapped function takes two arguments: one that every device holds whole, and one with a share for
each device. Work is padded to a multiple of the device count, so any count divides any step.
"""

import functools
import os
import pickle
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fsl_jax.errors import UserError
from fsl_jax.runtime import precision

DEVICES = "devices"  # the name of pmap's axis
EXIT_SECONDS = 30  # a process that fails alone waits this long, and then ends the whole job


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Join a job of several processes. Without a coordinator, JAX detects the cluster."""
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
    if coordinator is None:
        try:
            jax.distributed.initialize(shutdown_timeout_seconds=EXIT_SECONDS)
        except ValueError as error:
            raise UserError(
                "--distributed found no Cloud TPU, Slurm or Open MPI job. Elsewhere, give each "
                "process --coordinator=HOST:PORT --processes=N --process-id=I."
            ) from error
    else:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate",
            shutdown_timeout_seconds=EXIT_SECONDS,
            # JAX's own default is to listen on every interface.
            coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", coordinator),
        )
    counts = [len(jax.local_devices(process)) for process in range(jax.process_count())]
    if len(set(counts)) > 1:
        raise UserError(f"The processes have {counts} devices. Give each the same number.")


def is_leader() -> bool:
    """Whether this is the one process that prints, and reads and writes the run's directory."""
    return jax.process_index() == 0


def on_leader[T](action: Callable[[], T]) -> T:
    """The leader alone acts, and every process gets its result, or fails as it did.

    Every process must call this at the same point, and `action` must not call it again.
    """
    if jax.process_count() == 1:
        return action()
    outcome: Any = None
    if is_leader():
        try:
            outcome = action()
        except (UserError, OSError) as error:
            outcome = error
    outcome = _broadcast(outcome)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _broadcast(value: Any) -> Any:
    pickled = b"" if value is None else pickle.dumps(value)
    size = int(multihost_utils.broadcast_one_to_all(np.uint32(len(pickled))))
    if not size:
        return None
    words = np.frombuffer(pickled.ljust(size + -size % 4096, b"\0"), np.uint32)
    return pickle.loads(multihost_utils.broadcast_one_to_all(words).tobytes())


def highest(number: int) -> Any:
    """The highest of all processes' numbers. Nobody waits for the others until it is read."""
    if jax.process_count() == 1:
        return number
    return _pmax()(None, to_each(np.array(number, np.int32)))


@functools.cache
def _pmax() -> Any:
    return Mapped(lambda _, number: lax.pmax(number, DEVICES))


class Mapped:
    """`function(whole, share)` under pmap, at exact precision. Every device must return the same.

    With `donate`, the result reuses the buffers of `whole`.
    """

    def __init__(self, function: Callable[[Any, Any], Any], donate: bool = False) -> None:
        self.function, self.donate = precision.exact(function), donate
        # The share is wrapped because pmap matches a flat `in_axes` to leaves, not arguments,
        # whenever their numbers happen to agree, as they do for a head with no variables.
        self._mapped = jax.pmap(
            lambda whole, shares: self.function(whole, *shares),
            DEVICES,
            in_axes=(None, (0,)),
            out_axes=None,
            donate_argnums=(0,) if donate else (),
        )

    def __call__(self, whole: Any, share: Any) -> Any:
        return self._mapped(whole, (share,))

    def compiled(self, whole: Any, share: Any) -> Any:
        """The program that a call with these arguments runs, without running it."""
        return self._mapped.lower(whole, (share,)).compile()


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


def share_whole(tree: Any) -> Any:
    """Place all of a pytree as each local device's share."""
    return place(jax.tree.map(to_each, tree))


def share_size(count: int) -> int:
    return -(-count // jax.device_count())


def divide(array: np.ndarray) -> np.ndarray:
    """[count, ...] -> this process's [local devices, share, ...], padded with the last row."""
    padded = np.arange(jax.device_count() * share_size(len(array)))
    rows = padded.reshape(jax.process_count(), jax.local_device_count(), -1)[jax.process_index()]
    return array[np.minimum(rows, len(array) - 1)]


def gather(shares: Any) -> Any:
    """Inside pmap: all devices' shares, joined along the first axis."""
    return lax.all_gather(shares, DEVICES, tiled=True)


def mean(tree: Any) -> Any:
    """Inside pmap: the mean over devices. Of whole numbers, such as counters, the highest."""

    def agreed(x: Array) -> Array:
        return (lax.pmean if jnp.issubdtype(x.dtype, jnp.floating) else lax.pmax)(x, DEVICES)

    return jax.tree.map(agreed, tree)
