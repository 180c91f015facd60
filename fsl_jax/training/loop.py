"""One training loop, for whole-class pre-training and for episodic training."""

import collections
import dataclasses
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from fsl_jax.data.feed import Feed
from fsl_jax.errors import UserError
from fsl_jax.runtime import devices, parallel, signals
from fsl_jax.runtime.console import progress, say
from fsl_jax.runtime.memory import memory_advice
from fsl_jax.training import step
from fsl_jax.training.batch import Metrics
from fsl_jax.training.objectives import Objective
from fsl_jax.types import Weights
from fsl_jax.workdir import Workdir
from fsl_jax.workdir.checkpoint import Checkpoint, Checkpoints
from fsl_jax.workdir.curves import Scalars

CURVE_POINTS = 200  # per stage; the device waits for the host only at these and at checkpoints

Validate = Callable[[Weights], tuple[float, float]]
"""The accuracy on the validation classes, and by how much it may trail an earlier one and win."""


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    objective: Objective
    validate: Validate
    key: Array


def train(
    stage: Stage,
    weights: Weights,
    images: Feed,
    workdir: Workdir,
    description: dict[str, Any],
    checkpoint_every: int,
) -> Weights:
    """Run or resume a stage. Returns its weights that validation chose."""
    steps = stage.objective.options.steps
    state = step.initial_state(stage.objective, weights, stage.key)
    about = {"stage": stage.name, "step": 0, "seconds": 0.0, "best": None, "curve": []}
    start = Checkpoint(state, state.weights, description | about)
    with workdir.checkpoints(stage.name) as checkpoints:
        if restored := checkpoints.restore(like=state):
            start = restored._replace(about=restored.about | description)
            say(f"{stage.name}: found step {start.about['step']:,} of {steps:,}")
        elif not steps:
            checkpoints.save(0, start)
        if start.about["step"] == steps:
            return start.best
        history = History(stage, start, checkpoints, workdir)
        with signals.deferred() as signal, memory_advice(_memory_settings(stage.objective.stage)):
            _take_steps(stage, start.latest, images, history, checkpoint_every, signal)
        return history.best


class History:
    """What a stage keeps beside its state: the learning curve, and the best weights so far."""

    def __init__(
        self, stage: Stage, start: Checkpoint, checkpoints: Checkpoints, workdir: Workdir
    ) -> None:
        self.best, self.about, self.checkpoints = start.best, dict(start.about), checkpoints
        # Each step's metrics since the curve's last point. Checkpoints keep them, so that the
        # curve does not depend on where a run was stopped.
        self.pending: list[Metrics] = self.about.pop("pending", [])
        self.scalars = Scalars(workdir, stage.name, self.about["step"])
        self._stage = stage
        self._started = time.monotonic() - self.about["seconds"]

    def add_point(self, done: int, candidate: Weights | None) -> dict[str, Any]:
        """Average the pending steps into a point of the curve, and validate any `candidate`."""
        steps, self.pending = self._read_pending(done), []
        point: dict[str, Any] = {"step": done}
        point |= {name: float(np.mean([metrics[name] for metrics in steps])) for name in steps[0]}
        if candidate is not None:
            point |= self._validate(done, candidate)
        self.about["curve"].append(point)
        self.scalars.add(point)
        return point

    def _validate(self, done: int, candidate: Weights) -> dict[str, float]:
        if not self._stage.objective.options.validations:
            self.best, self.about["best"] = candidate, {"step": done, "accuracy": None}
            return {}
        accuracy, noise = self._stage.validate(candidate)
        say(f"{self._stage.name} step {done:,}: validation accuracy {accuracy:.2f}%")
        earlier = (point["validation"] for point in self.about["curve"] if "validation" in point)
        if accuracy + noise > max(earlier, default=-1):
            self.best, self.about["best"] = candidate, {"step": done, "accuracy": accuracy}
        return {"validation": accuracy}

    def snapshot(self, done: int, state: step.State) -> step.State:
        """Copy the state to the host: the next step reuses its buffers while Orbax writes."""
        self._read_pending(done)  # a bad loss is named before the weights that follow from it
        state = jax.tree.map(np.array, state)
        self._check_finite(state, "A weight", done)
        return state

    def save(self, done: int, snapshot: step.State) -> None:
        self.about |= {"step": done, "seconds": time.monotonic() - self._started}
        about = self.about | {"pending": self.pending}
        self.checkpoints.save(done, Checkpoint(snapshot, self.best, about))

    def _read_pending(self, done: int) -> list[Metrics]:
        self.pending = jax.tree.map(float, jax.device_get(self.pending))
        self._check_finite(self.pending, "The loss", done)
        return self.pending

    def _check_finite(self, tree: Any, what: str, done: int) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
            name, section = self._stage.name, self._stage.objective.stage
            raise UserError(
                f"{what} is not finite by {name} step {done:,}. Earlier checkpoints are whole. "
                f"Try a lower --config.{section}.learning_rate, in a new --workdir."
            )


def _take_steps(
    stage: Stage,
    state: step.State,
    images: Feed,
    history: History,
    checkpoint_every: int,
    signal: Callable[[], int],
) -> None:
    """Train on from the history's last step, until the stage ends or a signal stops it."""
    first, options = history.about["step"], stage.objective.options
    validations = np.linspace(0, options.steps, max(options.validations, 1) + 1).round()[1:]
    point_every = int(np.clip(options.steps // CURVE_POINTS, 10, 100))
    batches = step.batches(stage.objective, images, stage.key, first)
    state, pace, batch = parallel.replicate(state), _pacer(signal), next(batches)
    take_step = step.fitting_step(stage.objective, state, batch)
    batches = itertools.chain([batch], batches)
    with progress(stage.name, options.steps, "step", first, keep=True) as bar:
        for done, batch in zip(range(first + 1, options.steps + 1), batches, strict=False):
            state, metrics = take_step(state, batch)
            history.pending.append(metrics)
            stop = pace(metrics)
            bar.update()
            validating = done in validations
            saving = stop or validating or done % checkpoint_every == 0
            if saving:
                snapshot = history.snapshot(done, state)
            if validating or done % point_every == 0:
                point = history.add_point(done, snapshot.candidate if validating else None)
                shown = {name: point[name] for name in ("accuracy", "loss") if name in point}
                bar.set_postfix(shown, refresh=False)
            if saving:
                history.save(done, snapshot)
            if stop:
                break
    history.checkpoints.wait()
    history.scalars.flush()
    if number := int(parallel.highest(signal())):
        saved = f"{stage.name} step {done:,} is saved, and the same command resumes from it."
        raise signals.Stopped(number, saved)


def _pacer(signal: Callable[[], int]) -> Callable[[Metrics], bool]:
    """A function to call after each step. It waits for an earlier one, and says whether to stop.

    A signal may reach just one process, and all must stop at the same step. So they vote, and
    read the vote a few steps later, when that costs no wait.
    """
    queued: collections.deque[tuple[Metrics, Any]] = collections.deque()
    alone, ahead = jax.process_count() == 1, devices.steps_ahead()

    def pace(metrics: Metrics) -> bool:
        queued.append((metrics, parallel.highest(signal())))
        vote = jax.block_until_ready(queued.popleft())[1] if len(queued) > ahead else 0
        return bool(signal() if alone else vote)

    return pace


def _memory_settings(stage: str) -> str:
    smaller = "pretrain.batch" if stage == "pretrain" else "train.episodes_per_step, train.queries"
    return (
        "This run can resume with --config.backbone.remat (recompute activations), with "
        "--config.data.device_gb=0.5 (stream the images), or on more devices. A new --workdir can "
        f"also take a lower {smaller} or features.size."
    )
