"""What several test files share."""

import contextlib
import os
import resource
import subprocess
import sys
from pathlib import Path

from fsl_jax import experiment
from fsl_jax.config import loading

ROOT = Path(__file__).parents[1]
TINY = {
    "backbone.widths": "8,8,8,8",
    "features.size": "8",
    "backbone.pools": "1",
    "features.grids": "2,1",
    "pretrain.steps": "4",
    "pretrain.batch": "16",
    "pretrain.optimizer": "sgd",
    "train.steps": "4",
    "train.queries": "2",
    "train.episodes_per_step": "1",
    "validation.episodes": "20",
    "validation.images_per_class": "8",
    "eval.episodes": "20",
    "eval.queries": "3",
    "eval.shots": "1",
    "eval.images_per_class": "8",
}
FLOAT32 = {"precision": "float32"}  # for comparisons that are closer than bfloat16's rounding
REDUCED = {
    "backbone.widths": "16,32,32,32",
    "features.grids": "2,1",
    "pretrain.steps": "0",
    "pretrain.validations": "0",
    "train.steps": "0",
    "train.episodes_per_step": "1",
    "train.validations": "0",
    "eval.episodes": "100",
    "eval.shots": "1",
    "eval.queries": "3",
    "eval.images_per_class": "4",
}
PRETRAINING = {
    "pretrain.steps": "400",
    "pretrain.batch": "64",
    "pretrain.learning_rate": "0.02",
    "pretrain.augment.min_area": "1",
}


def reduced_run(method, workdir, overrides=None):
    """A run that is large enough to learn. Returns its accuracy."""
    config = loading.load(f"configs/{method}.py", REDUCED | (overrides or {}))
    return experiment.run(config, workdir)[0]["accuracy"]


def flags(overrides):
    return [f"--config.{name}={value}" for name, value in overrides.items()]


def train_args(config, workdir, overrides=None):
    """The command line of a tiny run. `config` is like `can` or `can:cifar_fs,small`."""
    method, colon, spec = config.partition(":")
    return [
        f"--config=configs/{method}.py{colon}{spec}",
        f"--workdir={workdir}",
        *flags(TINY | (overrides or {})),
    ]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def no_room_past(size):
    """Writes fail as on a full disk, part of the way through."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def environment(devices=1):
    """For a subprocess with simulated devices."""
    return os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}


def run_program(args, devices=1, variables=None, **options):
    command = [sys.executable, "-m", "fsl_jax.main", *map(str, args)]
    env = environment(devices) | (variables or {})
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=600, **options)
