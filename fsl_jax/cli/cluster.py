"""The flags with which `train`, `eval` and `sweep` join a job of several processes."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Iterator

from fsl_jax.errors import UserError

LOST_CONTACT = re.compile(r"Gloo|NCCL|coordination service", re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts (one process uses all its devices by itself)")
    group.add_argument(
        "--distributed", action="store_true", help="join this Cloud TPU, Slurm or Open MPI job"
    )
    group.add_argument("--coordinator", metavar="HOST:PORT", help="or else: process 0's address,")
    group.add_argument("--processes", type=int, metavar="N", help="the number of processes,")
    group.add_argument("--process-id", type=int, metavar="I", help="and this one's, from 0")


@contextlib.contextmanager
def joined(arguments: argparse.Namespace, computes: bool = True) -> Iterator[None]:
    """Join the job that the flags name, if any. This must come before any use of a device.

    A command that `computes` nothing leaves the accelerators to whichever job holds them.
    """
    if not computes:
        import jax

        jax.config.update("jax_platforms", "cpu")
    given = arguments.coordinator, arguments.processes, arguments.process_id
    if given != (None, None, None):
        _check(*given)
    elif not arguments.distributed:
        yield
        return

    from fsl_jax.runtime import parallel

    parallel.join(*given)
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if isinstance(error, UserError) or not LOST_CONTACT.search(str(error)):
            raise
        gist = str(error).partition("\n")[0]
        print(
            "fsl-jax: Lost contact with another process of the job. Start all again with the same "
            f"command to resume.\n{gist}",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)  # an ordinary exit would wait for the lost process


def _check(address: str | None, count: int | None, own: int | None) -> None:
    if address is None or count is None or own is None:
        raise UserError("Give --coordinator, --processes and --process-id together.")
    port = re.fullmatch(r".+:(\d+)", address)
    if not port or not 0 < int(port[1]) < 2**16:
        raise UserError(f"--coordinator takes HOST:PORT, like 10.0.0.1:8476, not {address!r}.")
    if not 0 <= own < count:
        raise UserError(f"--process-id={own} must be at least 0 and below --processes={count}.")
