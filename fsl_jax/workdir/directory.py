"""A run's directory: whose it is, and what it holds. docs/runs.md shows the layout.

Every process of a job makes the same calls, and the leader does the work.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath
from ml_collections import ConfigDict

from fsl_jax.config import loading, sources
from fsl_jax.config.settings import section_of, stages
from fsl_jax.data.table import Dataset
from fsl_jax.errors import UserError, some
from fsl_jax.model.network import Network
from fsl_jax.runtime import parallel
from fsl_jax.runtime.console import say
from fsl_jax.types import Weights
from fsl_jax.workdir import locks
from fsl_jax.workdir.checkpoint import Checkpoint, Checkpoints, unwritable

FORMAT = 2
FREE_OPTIONS = (  # these do not change the trained weights, so a rerun may change them
    "checkpoint_every",
    "data.path",
    "data.device_gb",
    "data.labels",  # for these two, the fingerprint tells whether the images are the same
    "data.skip_unreadable",
    "backbone.remat",
    "backbone.given_shape",
    "eval.episodes",
    "eval.split",
    "eval.images_per_class",
    "eval.seed",
    "eval.dirichlet",
    "eval.varying",
    "eval.self_training",
    "eval.corruption",
)
# As in every run of format 1.
STAY_OFF = (
    "data.max_image_size",
    "features.mirror",
    "validation.prefer_last",
    "train.cache_features",
)


class Trained(NamedTuple):
    """A finished run's model."""

    config: ConfigDict
    weights: Weights
    about: dict[str, Any]

    @property
    def network(self) -> Network:
        return Network(self.config, self.weights, tuple(self.about["training_classes"]))

    @property
    def classes_seen(self) -> tuple[str, ...]:
        """Those that it trained on, or its backbone or a teacher did."""
        return (*self.about["training_classes"], *self.about.get("inherited_classes", ()))


def describe(config: ConfigDict, dataset: Dataset) -> dict[str, Any]:
    """What config.json and every checkpoint say about their run."""
    return {
        "format": FORMAT,
        "config": config.to_dict(),
        "fingerprint": dataset.fingerprint,
        "training_classes": list(dataset.training_classes),
        "image_size": dataset.image_size,
        "sources": sources.of(config),
    }


class Workdir:
    """A run's directory, local or under gs://.

    Example:
        config, weights, about = Workdir("runs/mine").trained()
    """

    def __init__(self, path: str | Path) -> None:
        self.in_bucket = "://" in str(path)
        if self.in_bucket and not str(path).startswith("gs://"):
            raise UserError(f"A run is kept in a local directory or under gs://, not in {path}.")
        if self.in_bucket and not find_spec("gcsfs"):
            raise UserError(f"{path} needs gcsfs: pip install gcsfs")
        # Orbax needs absolute paths.
        self.path = epath.Path(path if self.in_bucket else Path(path).expanduser().resolve())
        self._check_lock: Callable[[], None] = lambda: None

    def __str__(self) -> str:
        return str(self.path)

    def checkpoints(self, stage: str, read_only: bool = False) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints" / stage, read_only, self._check_lock)

    @contextlib.contextmanager
    def claim(self, description: dict[str, Any]) -> Iterator[None]:
        """Take a new directory, or the same run's, and keep other runs out of it."""
        config = loading.from_stored(description["config"])
        check_processes_agree(description)
        self.check(config, description["fingerprint"])  # before even a lock is written
        with self.lock():
            self.check(config, description["fingerprint"])
            self.write("config.json", _json(description))
            yield

    def resume(self, config: ConfigDict) -> dict[str, Any]:
        """Let `config` take what the run that is here has settled, and `check` it.

        Returns that run's description, which is empty if there is none.
        """
        if stored := self.owner():
            there = loading.from_stored(stored["config"], stored["format"])
            if config.precision == "auto":
                config.precision = there.precision
            began, asked = loading.flatten(there), loading.flatten(config)
            off = {k: began[k] for k in STAY_OFF if asked[k] and not began[k]}
            config.update_from_flattened_dict(off)
            self.check(config)
            if off:
                say(f"{self} began without {', '.join(off)}, and stays so.")
        return stored or {}

    def check(self, config: ConfigDict, fingerprint: str | None = None) -> None:
        """Refuse a directory that holds anything but this run."""
        if (stored := self.owner()) is None:
            return
        there = loading.from_stored(stored["config"], stored["format"])
        changes = _changes(there, loading.from_stored(config.to_dict()), FREE_OPTIONS)
        if not changes and fingerprint not in (None, stored["fingerprint"]):
            changes = ["its images were others"]
        edited = sources.edited(stored.get("sources", {}), config)
        if changes := changes + [f"the code of {name} has changed" for name in edited]:
            raise UserError(
                f"{self} holds a different run: {some(changes)}. Choose another --workdir, "
                "or test that run with `fsl-jax eval`."
            )

    def owner(self) -> dict[str, Any] | None:
        """The description of the run that is here. None if the directory is new or empty."""
        return parallel.on_leader(self._owner)

    def _owner(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        if not self.path.is_dir():
            raise UserError(f"{self} is a file. Choose a directory for --workdir.")
        if (self.path / "config.json").exists():
            return self.read_description()
        # A bucket lists the placeholder of an empty folder, which is nothing inside it.
        inside = (p for p in self.path.iterdir() if p != self.path and p.exists())
        if names := [p.name for p in inside if not p.name.startswith(".")]:
            raise UserError(
                f"{self} is not a run's directory, and holds {some(sorted(names), 3)}. "
                "Choose a new or empty --workdir."
            )
        return None

    def is_writable(self) -> bool:
        return parallel.on_leader(lambda: self.in_bucket or os.access(self.path, os.W_OK))

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        with contextlib.ExitStack() as held:

            def acquire() -> None:
                kind = locks.lease if self.in_bucket else locks.file_lock
                self._check_lock = held.enter_context(kind(str(self)))

            parallel.on_leader(acquire)
            yield

    def description(self) -> dict[str, Any]:
        return parallel.on_leader(self.read_description)

    def read_description(self) -> dict[str, Any]:
        """As `description`, for a process that works alone. It opens no device."""
        if not (self.path / "config.json").exists():
            cause = "there is no config.json in it" if self.path.exists() else "it does not exist"
            raise UserError(f"{self} holds no run: {cause}.")
        return self.read_json("config.json", "config", "fingerprint")

    def trained(self) -> Trained:
        """The weights that validation chose in the last stage."""
        description = self.description()
        config = loading.from_stored(description["config"], description["format"])
        stage = stages(config)[-1]
        if not (checkpoint := self.finished(stage, config[section_of(stage)].steps)):
            raise UserError(f"The run in {self} has not finished. Its own command resumes it.")
        return Trained(config, checkpoint.best, checkpoint.about)

    def finished(self, stage: str, steps: int) -> Checkpoint | None:
        """A stage's checkpoint after all its `steps`, if it has one, without the optimiser."""
        with self.checkpoints(stage, read_only=True) as checkpoints:
            checkpoint = checkpoints.restore() if steps in checkpoints.steps() else None
        return checkpoint if checkpoint and checkpoint.about["step"] == steps else None

    def curves(self) -> dict[str, list[dict[str, Any]]]:
        """Each stage's learning curve. An exported run keeps them all with its last stage."""
        curves: dict[str, Any] = {}
        for stage in stages(loading.from_stored(self.description()["config"])):
            with self.checkpoints(stage, read_only=True) as checkpoints:
                if checkpoint := checkpoints.restore():
                    curves |= checkpoint.about.get("curves", {stage: checkpoint.about["curve"]})
        return {stage: curve for stage, curve in curves.items() if curve}

    def has_checkpoints(self, stage: str) -> bool:
        if not self.owner():
            return False
        with self.checkpoints(stage, read_only=True) as checkpoints:
            return bool(checkpoints.steps())

    def read_json(self, name: str, *fields: str) -> dict[str, Any]:
        """A file of ours, which must have these fields."""
        path = self.path / name
        try:
            stored = json.loads(path.read_bytes())
            version = int(stored["format"])
        except ValueError, KeyError, TypeError:
            stored, version = None, 0
        if version > FORMAT:
            raise UserError(f"{path} has format {version}. Upgrade fsl_jax to read it.")
        if stored is None or not stored.keys() >= set(fields):
            raise UserError(f"{path} is damaged, or was not written by fsl_jax.")
        return stored

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.write(name, _json({"format": FORMAT} | content))

    def write(self, name: str, content: bytes, in_place: bool = False) -> None:
        """Write a file whole or not at all. `in_place` suits one that a reader keeps open."""
        parallel.on_leader(lambda: self._write(self.path / name, content, in_place))

    def _write(self, path: epath.Path, content: bytes, in_place: bool) -> None:
        self._check_lock()
        try:
            if self.in_bucket:  # there are no folders, and an object appears whole
                path.write_bytes(content)
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            written = path if in_place else path.with_name(f".{path.name}.partial")
            written.write_bytes(content)
            written.replace(path)
        except OSError as error:
            raise unwritable(path, error) from error


def _changes(there: ConfigDict, here: ConfigDict, free: tuple[str, ...]) -> list[str]:
    old, new = loading.flatten(there), loading.flatten(here)
    return [
        f"{name} is {old.get(name)!r} there and {new.get(name)!r} here"
        for name in sorted(new | old, key=lambda name: "." in name)
        if name not in free and old.get(name) != new.get(name)
    ]


def check_processes_agree(description: dict[str, Any]) -> None:
    """Processes with other options or images would train on without a sign, or hang."""
    leaders = parallel.on_leader(lambda: description)
    there, here = (loading.from_stored(one["config"]) for one in (leaders, description))
    changes = _changes(there, here, ("data.path",))
    if leaders["fingerprint"] != description["fingerprint"]:
        changes.append("the images are others")
    if changes:
        raise UserError(
            f"This process differs from the job's first: {some(changes, 3)}. "
            "Give all the same command and the same data."
        )


def _json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=1, ensure_ascii=False).encode() + b"\n"
