"""A finished run -> a small one to hand to others, with the chosen weights only."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from fsl_jax.config.settings import stages
from fsl_jax.errors import UserError
from fsl_jax.runtime.console import say
from fsl_jax.types import MODEL_PARTS, Weights
from fsl_jax.workdir.checkpoint import Checkpoint
from fsl_jax.workdir.directory import Workdir

PLACES = ("labels", "from_run", "teacher", "name")  # the options that may hold a path
# Orbax writes the full path into these, and only ever asks whether they exist.
MARKS = "checkpoints/*/*/commit_success.txt", "checkpoints/*/*/*/commit_success.txt"


def write(path: str, out: str, float16: bool = False) -> None:
    """`float16` halves the size. The results stay behind then, as they are of other weights."""
    source, target = Workdir(path), Workdir(out)
    trained, curves = source.trained(), source.curves()
    if target.owner():
        raise UserError(f"{target} holds a run already. Choose a new or empty directory.")
    weights = {part: trained.weights[part] for part in MODEL_PARTS if part in trained.weights}
    description = source.description()
    description["config"] = _without_paths(description["config"])
    about = trained.about | description | {"curves": curves}
    if float16 := float16 or "float16" in about:
        weights, about = _halved(weights), about | {"float16": True}
    with target.claim(description):
        with target.checkpoints(stages(trained.config)[-1]) as checkpoints:
            checkpoints.save(trained.about["step"], Checkpoint(None, weights, about))
        for name in _matching(target, *MARKS):
            target.write(name, b"")
        if float16 == ("float16" in trained.about):
            for name in _matching(source, "episodes/*.npy", "results.json"):
                target.write(name, (source.path / name).read_bytes())
    say(f"Wrote {target}. To test it: fsl-jax eval --workdir={out} --config.data.path=DIR")


def _matching(workdir: Workdir, *patterns: str) -> list[str]:
    files = (file for pattern in patterns for file in workdir.path.glob(pattern))
    return [str(file.relative_to(workdir.path)) for file in files]


def _without_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """They lead nowhere on another machine, and tell of this one."""
    options = flatten_dict(config) | {("data", "path"): ""}
    for option, value in options.items():
        if option[-1] in PLACES and isinstance(value, str) and value.startswith(("/", "~", "gs:")):
            options[option] = Path(value).name
    return unflatten_dict(options)


def _halved(weights: Weights) -> Weights:
    """Matrices and kernels in float16. Vectors are small, and a variance needs its range."""

    def halved(x: np.ndarray) -> np.ndarray:
        if x.ndim < 2 or x.dtype != np.float32:
            return x
        if np.abs(x).max() > np.finfo(np.float16).max:
            raise UserError("This run has weights too large for float16. Leave --float16 out.")
        return x.astype(np.float16)

    return jax.tree.map(halved, weights)
