"""What a PyTorch user who cares for speed turns on."""

import contextlib
from typing import Any

import torch
import torch._inductor.config
from workloads import Machine

from fsl_jax.runtime.memory import reusing_freed_memory

_FOR_GOOD = contextlib.ExitStack()  # each measurement has a process of its own


def tune(inference: bool) -> None:
    _FOR_GOOD.enter_context(reusing_freed_memory())  # the allocator that fsl_jax runs with
    torch.backends.cudnn.benchmark = True
    # Weights become constants, so that BatchNorm folds into them and they are packed once.
    torch._inductor.config.freezing = inference


def fastest_dtype(machine: Machine) -> torch.dtype:
    return torch.bfloat16 if machine.bfloat16 else torch.float32


def compiled(machine: Machine, function: Any) -> Any:
    """A tiny run only traces, since generating the code takes minutes."""
    return torch.compile(function, dynamic=False, backend="eager" if machine.tiny else "inductor")
