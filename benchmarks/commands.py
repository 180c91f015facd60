"""Whole commands, and the same work from Python. Each runs in a new process, start-up included."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from measure import Timing, seconds
from workloads import Machine

CONFIG = "configs/ssformers.py"
ONE_STEP = {"eval.episodes": 100, "pretrain.steps": 1, "train.steps": 1}
TINY = {"backbone.widths": "8,8,8,8", "pretrain.steps": 0, "train.steps": 0, "eval.shots": 1}
FROM_PYTHON = """
import ast, sys
from fsl_jax import experiment
from fsl_jax.config import loading
experiment.run(loading.load(sys.argv[1], ast.literal_eval(sys.argv[2])), sys.argv[3])
"""


def timings(machine: Machine) -> Iterator[tuple[str, Timing]]:
    with tempfile.TemporaryDirectory() as folder:

        def timed(*words: str) -> float:
            environment = os.environ | {"FSL_JAX_CACHE": folder}
            command = [sys.executable, *words]
            return seconds(
                lambda: subprocess.run(command, check=True, capture_output=True, env=environment)
            )

        def from_shell(options: dict[str, Any]) -> float:
            flags = [f"--config.{name}={value}" for name, value in options.items()]
            workdir = f"--workdir={tempfile.mkdtemp(dir=folder)}"
            return timed("-m", "fsl_jax.main", f"--config={CONFIG}", workdir, *flags)

        def from_python(options: dict[str, Any]) -> float:
            return timed("-c", FROM_PYTHON, CONFIG, repr(options), tempfile.mkdtemp(dir=folder))

        yield "fsl-jax --help", Timing([timed("-m", "fsl_jax.main", "--help")])
        short = ONE_STEP | TINY if machine.tiny else ONE_STEP
        yield "one-step run, empty caches", Timing([from_shell(short)])
        repeats = range(1 if machine.tiny else 3)
        yield "one-step run from Python", Timing([from_python(short) for _ in repeats])
        if not machine.tiny:
            yield "one-step run, warm caches", Timing([from_shell(short) for _ in repeats])
            from_shell({})  # to fill the caches
            yield "the demonstration, warm caches", Timing([from_shell({})])
            yield "the demonstration from Python", Timing([from_python({})])
