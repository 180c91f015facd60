"""Orbax checkpoints.

One checkpoint holds a stage's `latest` state, its `best` weights so far, and `about`, which
describes them. They are written in one atomic step, so they can never disagree.
"""

import contextlib
import errno
import functools
import hashlib
import json
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict
from orbax.checkpoint.path import atomicity

from fsl_jax.errors import UserError
from fsl_jax.runtime import parallel, signals
from fsl_jax.runtime.console import say
from fsl_jax.types import Weights, with_empty_parts

ARRAYS = ("best", "latest")  # an exported run has no `latest`
KEPT = 2  # the one before the newest is there in case the newest is damaged
UNFINISHED = ".orbax-checkpoint-tmp"  # Orbax takes no folder with this in its name for a step
PAUSES = (0.1, 1.0, 4.0)  # seconds before each further attempt to read
OUT_OF_REACH = re.compile(  # as the system and TensorStore word what is no fault of a file's
    "Input/output|Permission denied|not permitted|timed out|Stale file|Too many open|Connection|"
    "temporarily|UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED"
)

Items = dict[str, dict[str, Any]]  # a checkpoint as stored: its arrays by name, and `about`


class Checkpoint(NamedTuple):
    latest: Any
    best: Weights
    about: dict[str, Any]


class _OwnTemporaryPath(atomicity.AtomicRenameTemporaryPath):
    """A new folder for each attempt to save.

    When one file fails, Orbax raises at once, and leaves the others' writers running. Under its own
    fixed name, they would write into the next attempt's folder, or keep it from being emptied.
    """

    @classmethod
    def from_final(cls, final_path: epath.Path, **options: Any) -> _OwnTemporaryPath:
        name = f"{final_path.name}{UNFINISHED}-{secrets.token_hex(4)}"
        return cls(final_path.parent / name, final_path, **options)


class Checkpoints:
    """The checkpoints of one stage. Every process of a job makes the same calls.

    All processes hold the whole state, so the leader alone touches the files, and a lost process
    cannot leave a checkpoint half written.
    """

    def __init__(
        self,
        directory: epath.Path,
        read_only: bool = False,
        check_lock: Callable[[], None] = lambda: None,
    ) -> None:
        self._directory, self._read_only, self._check_lock = directory, read_only, check_lock
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def __enter__(self) -> Checkpoints:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        self._writer.shutdown()  # the last save completes, whatever has failed since
        if "_manager" in vars(self):
            self._manager.close()
        if failure is None:
            self.wait()

    @functools.cached_property
    def _manager(self) -> ocp.CheckpointManager:
        in_bucket = "://" in str(self._directory)  # where Orbax writes in place, and marks the end
        options = ocp.CheckpointManagerOptions(
            max_to_keep=KEPT,
            create=False,
            save_root_metadata=False,
            lightweight_initialize=True,
            cleanup_tmp_directories=in_bucket and not self._read_only and self._directory.exists(),
            temporary_path_class=None if in_bucket else _OwnTemporaryPath,
            enable_async_checkpointing=False,  # `_writer` takes the checksums off the loop too
            multiprocessing_options=ocp.options.MultiprocessingOptions(active_processes={0}),
        )
        return ocp.CheckpointManager(self._directory, options=options)

    def save(self, step: int, checkpoint: Checkpoint) -> None:
        """Returns while the files are being written. A failure shows in the next call."""
        self.wait()
        if parallel.is_leader():
            self._writing = self._writer.submit(self._write, step, _items(checkpoint))

    def wait(self) -> None:
        """Wait until the last save is complete."""
        parallel.on_leader(lambda: self._writing.result() if self._writing else None)

    def _write(self, step: int, items: Items) -> None:
        self._check_lock()
        checksums = {name: _checksum(item) for name, item in items.items()}
        arguments = ocp.args.Composite(
            **{name: ocp.args.StandardSave(items[name]) for name in ARRAYS if items[name]},
            about=ocp.args.JsonSave(items["about"] | {"checksums": checksums}),
        )
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._remove_unfinished()  # first, to make room
            with _quiet_orbax():
                self._manager.save(step, args=arguments, force=True)
            self._remove_unfinished()
            signals.note_progress()
        except (OSError, ValueError) as error:  # TensorStore's are ValueErrors
            raise unwritable(self._directory / str(step), error) from error

    def _remove_unfinished(self) -> None:
        """What a kill or a failed save left. A later call takes what is still being written to."""
        for leftover in Path(self._directory).glob(f"*{UNFINISHED}*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def steps(self) -> list[int]:
        return parallel.on_leader(lambda: list(self._manager.all_steps()))

    def restore(self, like: Any = None) -> Checkpoint | None:
        """The newest sound checkpoint, if any. `latest` is read only given a state `like` it."""
        arrays = ("best",) if like is None else ARRAYS
        if (items := parallel.on_leader(lambda: self._read_newest(arrays))) is None:
            return None
        latest = None if like is None else self._as_state(items, like)
        best = with_empty_parts(unflatten_dict(items["best"], sep=":"))
        if "float16" in items["about"]:
            best = jax.tree.map(
                lambda x: x.astype(np.float32) if x.dtype == np.float16 else x, best
            )
        return Checkpoint(latest, best, items["about"])

    def _read_newest(self, arrays: tuple[str, ...]) -> Items | None:
        damaged: list[int] = []
        for step in sorted(self._manager.all_steps(), reverse=True):
            if (items := self._read(step, arrays)) is None:
                damaged.append(step)
                continue
            for newer in damaged:
                say(f"{self._directory / str(newer)} is damaged. Falling back to step {step:,}.")
                if not self._read_only:
                    self._set_aside(newer)  # training will write it again
            return items
        if damaged:
            raise UserError(
                f"No checkpoint in {self._directory} can be read: they are damaged. Restore them "
                "from a copy, or move that folder away to train the stage again."
            )
        return None

    def _set_aside(self, step: int) -> None:
        """Into `damaged/`, beside the folder that holds the stages."""
        name = f"{self._directory.name}-{step}-{secrets.token_hex(2)}"
        aside = self._directory.parent.parent / "damaged" / name
        aside.parent.mkdir(exist_ok=True)
        (self._directory / str(step)).rename(aside)
        self._manager.reload()
        say(f"It is kept as {aside}")

    def _read(self, step: int, arrays: tuple[str, ...]) -> Items | None:
        """None if it is damaged, which takes two failures with every file within reach."""
        suspect = False
        for pause in (0, *PAUSES):
            time.sleep(pause)
            try:
                return self._verified(step, arrays)
            except MemoryError:
                raise
            except Exception as error:  # damage comes as any error, of Orbax or of a parser
                obstacle = _obstacle(error, self._directory / str(step))
            if suspect and not obstacle:
                return None
            suspect = not obstacle
        raise UserError(
            f"{self._directory / str(step)} cannot be read: {obstacle or 'the errors vary'}. "
            "Nothing has been changed. Run the same command when its disk can be read again."
        )

    def _verified(self, step: int, arrays: tuple[str, ...]) -> Items:
        wanted = {name: ocp.args.StandardRestore() for name in arrays}
        arguments = ocp.args.Composite(about=ocp.args.JsonRestore(), **wanted)
        with _quiet_orbax():
            stored = self._manager.restore(step, args=arguments)
        items = {name: dict(stored[name]) for name in (*arrays, "about")}
        checksums = items["about"].pop("checksums", {})
        if any(_checksum(items[name]) != checksums[name] for name in items.keys() & checksums):
            raise ValueError("A checksum is wrong.")
        return items

    def _as_state(self, items: Items, like: Any) -> Any:
        stored, wanted = items["latest"], _named_leaves(like)
        if items["about"].get("format") == 1:  # it held the rotation's weights even where unused
            stored = {k: v for k, v in stored.items() if k in wanted or ":rotation:" not in k}
        if jax.tree.map(np.shape, stored) != jax.tree.map(np.shape, wanted):
            raise UserError(
                f"The checkpoints in {self._directory} do not fit this model and optimiser. "
                "Resume with the code that wrote them, or choose another --workdir."
            )
        return jax.tree.unflatten(jax.tree.structure(like), [stored[name] for name in wanted])


def _obstacle(error: BaseException | None, folder: epath.Path) -> str:
    """What kept a checkpoint from being read, other than its own bytes. Empty if nothing did."""
    while error:
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            return str(error) or type(error).__name__
        if found := OUT_OF_REACH.search(str(error).replace(str(folder), "")):
            return found[0]
        error = error.__cause__ or error.__context__
    try:  # Orbax takes some files that it may not open for missing ones
        _read_all(folder)
    except OSError as plain:
        return str(plain)
    return ""


def _read_all(folder: epath.Path) -> None:
    for path in (path for path in folder.iterdir() if path != folder):
        _read_all(path) if path.is_dir() else path.read_bytes()


def unwritable(path: epath.Path, error: Exception) -> UserError:
    # TensorStore buries the system's reason in a page of its own details.
    reasons = (os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    reason = next((reason for reason in reasons if reason in str(error)), str(error)[:300])
    return UserError(
        f"Cannot write {path}: {reason}. Earlier checkpoints are whole. Free some space or restore "
        "access, and the same command resumes."
    )


def _items(checkpoint: Checkpoint) -> Items:
    parts = {part: own for part, own in jax.device_get(checkpoint.best).items() if own}
    return {
        "latest": _named_leaves(checkpoint.latest),
        "best": flatten_dict(parts, sep=":"),
        "about": json.loads(json.dumps(checkpoint.about)),  # a copy, and as it will be read
    }


def _named_leaves(tree: Any) -> dict[str, np.ndarray]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=":"): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _checksum(item: dict[str, Any]) -> str:
    """Orbax has none for the arrays' bytes, so a flipped bit would pass for a weight."""

    def array(value: np.ndarray) -> tuple[Any, ...]:
        return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()

    return hashlib.sha256(json.dumps(item, sort_keys=True, default=array).encode()).hexdigest()


@contextlib.contextmanager
def _quiet_orbax() -> Iterator[None]:
    """Silence Orbax, which warns of every restore without a template, and logs what it raises."""
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    yield
    logger.setLevel(level)  # not after a failure, which its other threads are still logging
