"""Orbax checkpoints.

One checkpoint holds a stage's `latest` state, its `best` weights so far, and `about`, which
describes them. They are written in one atomic step, so they can never disagree.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from fsl_jax.types import Weights

KEPT = 2  # the one before the newest is there in case the newest is damaged


class Checkpoint(NamedTuple):
    latest: Any
    best: Weights
    about: dict[str, Any]


class Checkpoints:
    """The checkpoints of one stage. Every process of a job makes the same calls."""

    def __init__(self, directory: epath.Path, read_only: bool = False) -> None:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=None if read_only else KEPT,
            read_only=read_only,
            create=not read_only,
            cleanup_tmp_directories=not read_only,
        )
        self._manager = ocp.CheckpointManager(directory, options=options)

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *exception: object) -> None:
        self._manager.close()  # waits for the last save

    def save(self, step: int, checkpoint: Checkpoint) -> None:
        """Returns while the files are still being written."""
        parts = {part: own for part, own in checkpoint.best.items() if own}
        items = ocp.args.Composite(
            latest=ocp.args.StandardSave(_named_leaves(checkpoint.latest)),
            best=ocp.args.StandardSave(flatten_dict(parts, sep=":")),
            about=ocp.args.JsonSave(checkpoint.about),
        )
        self._manager.save(step, args=items, force=True)

    def restore(self, like: Any = None) -> Checkpoint | None:
        """The newest checkpoint, if any. `latest` is read only given a state `like` it."""
        if (step := self._manager.latest_step()) is None:
            return None
        wanted: dict[str, Any] = {
            "best": ocp.args.StandardRestore(),
            "about": ocp.args.JsonRestore(),
        }
        if like is not None:
            wanted["latest"] = ocp.args.StandardRestore(_named_leaves(like))
        items = self._manager.restore(step, args=ocp.args.Composite(**wanted))
        latest = None
        if like is not None:
            leaves = [items["latest"][name] for name in _named_leaves(like)]
            latest = jax.tree.unflatten(jax.tree.structure(like), leaves)
        best = {"head": {}} | unflatten_dict(dict(items["best"]), sep=":")
        return Checkpoint(latest, best, dict(items["about"]))


def _named_leaves(tree: Any) -> dict[str, np.ndarray]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=":"): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
