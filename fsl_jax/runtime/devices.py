"""How much work and data to give the devices.

These are decisions of the host. Code that is traced branches by `lax.platform_dependent` instead,
so that one program is right for whichever device it is compiled for.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

CPU_WORKING_BYTES, ACCELERATOR_WORKING_BYTES = 2**24, 2**30
OWN_GROUP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def working_bytes() -> int:
    """How much one call should touch: a CPU is fastest in its cache, an accelerator when full."""
    return CPU_WORKING_BYTES if on_cpu() else ACCELERATOR_WORKING_BYTES


def steps_ahead() -> int:
    """Steps to queue: enough to keep an accelerator busy, and few enough to stop soon.

    A CPU would only hold the scratch space of two steps at once.
    """
    return 0 if on_cpu() else 3


def resident_bytes(gigabytes: float) -> float:
    """The size up to which a table is kept on the device. 0 gigabytes means: by its memory."""
    if gigabytes:
        return gigabytes * 1e9
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 6e9) / 4


def needed_bytes(compiled: Any) -> int:
    """The memory that a compiled program takes on each device, with its arguments."""
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return int(held + sizes.temp_size_in_bytes)


def memory_bytes() -> float:
    """What a program may take of a device. A CPU leaves half of its memory to everything else."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return 0.9 * limit
    return min([psutil.virtual_memory().total, *_container_limits()]) / 2 / jax.local_device_count()


def _container_limits() -> Iterator[int]:
    """What Docker or Slurm allows: the limits of this process's control group and those above."""
    with contextlib.suppress(OSError):
        own = Path(OWN_GROUP.read_text().rpartition("::/")[2].strip())
        for file in (GROUPS / group / "memory.max" for group in (own, *own.parents)):
            if file.exists() and (limit := file.read_text().strip()).isdigit():
                yield int(limit)


def describe() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"
