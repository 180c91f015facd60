"""A run's directory: whose it is, and what it holds. docs/runs.md shows the layout."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
from etils import epath
from ml_collections import ConfigDict

from fsl_jax import parallel
from fsl_jax.checkpoint import Checkpoints
from fsl_jax.config import loading
from fsl_jax.data.table import Dataset
from fsl_jax.errors import UserError, some
from fsl_jax.types import Weights

FORMAT = 1
STAGES = ("pretrain", "train")
LOCK = ".lock"
FREE_OPTIONS = (  # these do not change the trained weights, so a rerun may change them
    "checkpoint_every",
    "data.path",
    "data.device_gb",
    "backbone.remat",
    "eval.episodes",
    "eval.split",
    "eval.images_per_class",
    "eval.seed",
    "eval.dirichlet",
    "eval.self_training",
    "eval.corruption",
)


class Trained(NamedTuple):
    """A finished run's model."""

    config: ConfigDict
    weights: Weights
    about: dict[str, Any]


def describe(config: ConfigDict, dataset: Dataset) -> dict[str, Any]:
    """What config.json and every checkpoint say about their run."""
    return {
        "format": FORMAT,
        "config": config.to_dict(),
        "fingerprint": dataset.fingerprint,
        "training_classes": list(dataset.splits["train"].classes),
    }


def stages(config: ConfigDict) -> list[str]:
    """Those that have steps. A run with none stores its initial weights under `train`."""
    return [stage for stage in STAGES if config[stage].steps] or ["train"]


class Workdir:
    def __init__(self, path: str | Path) -> None:
        # Orbax needs absolute paths.
        self.path = epath.Path(path if "://" in str(path) else Path(path).expanduser().resolve())

    def __str__(self) -> str:
        return str(self.path)

    def checkpoints(self, stage: str, read_only: bool = False) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints" / stage, read_only)

    @contextlib.contextmanager
    def claim(self, description: dict[str, Any]) -> Iterator[None]:
        """Take a new directory, or the same run's, and keep other runs out of it."""
        self.check(loading.from_stored(description["config"]), description["fingerprint"])
        parallel.on_any_process(False)  # all have looked before the leader writes
        with self.lock():
            self.check(loading.from_stored(description["config"]), description["fingerprint"])
            self.write("config.json", _json(description))
            yield

    def check(self, config: ConfigDict, fingerprint: str | None = None) -> None:
        """Refuse a directory that holds anything but this run."""
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise UserError(f"{self} is a file. Choose a directory for --workdir.")
        if not (self.path / "config.json").exists():
            if names := [p.name for p in self.path.iterdir() if not p.name.startswith(".")]:
                raise UserError(
                    f"{self} is not a run's directory, and holds {some(sorted(names), 3)}. "
                    "Choose a new or empty --workdir."
                )
            return
        stored = self.description()
        old, new = loading.flatten(loading.from_stored(stored["config"])), loading.flatten(config)
        changes = [
            f"{name} is {old.get(name)!r} there and {new[name]!r} here"
            for name in sorted(new, key=lambda name: "." in name)
            if name not in FREE_OPTIONS and old.get(name) != new[name]
        ]
        if not changes and fingerprint not in (None, stored["fingerprint"]):
            changes = ["its images were others"]
        if changes:
            raise UserError(
                f"{self} holds a different run: {some(changes, 3)}. Choose another --workdir, "
                "or test that run with `fsl-jax eval`."
            )

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """The kernel drops the lock with its process, so a killed run leaves none behind."""
        if not parallel.is_leader() or "://" in str(self):
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(str(self.path / LOCK), timeout=0).acquire()
        except filelock.Timeout:
            raise UserError(
                f"Another process is working in {self}. Wait for it, or choose another --workdir."
            ) from None
        with lock:
            yield

    def description(self) -> dict[str, Any]:
        if not (self.path / "config.json").exists():
            raise UserError(f"{self} holds no run: there is no config.json in it.")
        return self.read_json("config.json")

    def trained(self) -> Trained:
        """The weights that validation chose in the last stage."""
        config = loading.from_stored(self.description()["config"])
        stage, checkpoint = stages(config)[-1], None
        if (self.path / "checkpoints" / stage).exists():
            with self.checkpoints(stage, read_only=True) as checkpoints:
                checkpoint = checkpoints.restore()
        if checkpoint is None or checkpoint.about["step"] < config[stage].steps:
            raise UserError(f"The run in {self} has not finished. Its own command resumes it.")
        return Trained(config, checkpoint.best, checkpoint.about)

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.path / name
        try:
            stored = json.loads(path.read_bytes())
            version = int(stored["format"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged, or was not written by fsl_jax.") from error
        if version > FORMAT:
            raise UserError(f"{path} has format {version}. Upgrade fsl_jax to read it.")
        return stored

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.write(name, _json({"format": FORMAT} | content))

    def write(self, name: str, content: bytes) -> None:
        """All or nothing, and by the leader alone."""
        if parallel.is_leader():
            path = self.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f".{path.name}.partial")
            partial.write_bytes(content)
            partial.replace(path)


def _json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=1, ensure_ascii=False).encode() + b"\n"
