"""One training loop, for whole-class pre-training and for episodic training."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from fsl_jax import parallel, step
from fsl_jax.checkpoint import Checkpoint
from fsl_jax.console import progress, say
from fsl_jax.data.feed import Feed
from fsl_jax.errors import UserError
from fsl_jax.objectives import Metrics, Objective
from fsl_jax.types import Weights
from fsl_jax.workdir import Workdir

CURVE_POINTS = 200  # per stage; the host waits for the device only at these


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    objective: Objective
    validate: Callable[[Weights], float]  # accuracy on the validation classes
    key: Array


def train(
    stage: Stage,
    weights: Weights,
    images: Feed,
    workdir: Workdir,
    description: dict[str, Any],
    checkpoint_every: int,
) -> Weights:
    """Run or resume a stage. Returns its weights that did best on the validation classes."""
    options = stage.objective.options
    state = step.initial_state(stage.objective, weights, stage.key)
    about = description | {
        "stage": stage.name,
        "step": 0,
        "seconds": 0.0,
        "best": None,
        "curve": [],
    }
    with workdir.checkpoints(stage.name) as checkpoints:
        if restored := checkpoints.restore(like=state):
            state, weights, about = restored
            say(f"{stage.name}: found step {about['step']:,} of {options.steps:,}")
        elif not options.steps:
            checkpoints.save(0, Checkpoint(state, state.weights, about))
        first = about["step"]
        if first == options.steps:
            return weights

        validations = np.linspace(0, options.steps, max(options.validations, 1) + 1).round()[1:]
        log_every = int(np.clip(options.steps // CURVE_POINTS, 10, 100))
        take_step = step.make_step(stage.objective)
        batches = step.batches(stage.objective, images, stage.key, first)
        state, pending = parallel.replicate(state), []
        started = time.monotonic() - about["seconds"]
        with (
            progress(stage.name, options.steps, "step", first, keep=True) as bar,
            _scalars(workdir, stage.name, about["curve"]) as log,
        ):
            for done, batch in zip(range(first + 1, options.steps + 1), batches, strict=False):
                state, metrics = take_step(state, batch)
                pending.append(metrics)
                validating = done in validations
                saving = validating or done % checkpoint_every == 0
                if not saving and done % log_every:
                    continue

                point = _summarise(pending, stage.name, done)
                bar.set_postfix(loss=point["loss"], accuracy=point["accuracy"], refresh=False)
                bar.update(len(pending))
                pending = []
                if saving:
                    # A copy, because the next step reuses the buffers while Orbax writes.
                    snapshot = jax.tree.map(np.array, state)
                    _check_finite(snapshot.weights, "A weight", stage.name, done)
                if validating:
                    accuracy = stage.validate(snapshot.candidate) if options.validations else None
                    if accuracy is not None:
                        point["validation"] = accuracy
                        say(f"{stage.name} step {done:,}: validation accuracy {accuracy:.2f}%")
                    if (
                        accuracy is None
                        or not about["best"]
                        or accuracy > about["best"]["accuracy"]
                    ):
                        weights, about["best"] = (
                            snapshot.candidate,
                            {"step": done, "accuracy": accuracy},
                        )
                log(point)
                about |= {
                    "step": done,
                    "seconds": time.monotonic() - started,
                    "curve": [*about["curve"], point],
                }
                if saving:
                    checkpoints.save(
                        done, Checkpoint(snapshot, jax.device_get(weights), dict(about))
                    )
    return weights


def _summarise(pending: list[Metrics], stage: str, done: int) -> dict[str, Any]:
    steps = jax.device_get(pending)
    means = {name: float(np.mean([metrics[name] for metrics in steps])) for name in steps[0]}
    _check_finite(means, "The loss", stage, done)
    return {"step": done} | means


def _check_finite(tree: Any, what: str, stage: str, done: int) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
        raise UserError(
            f"{what} is not finite at {stage} step {done:,}. Earlier checkpoints are untouched. "
            f"Try a lower --config.{stage}.learning_rate, in a new --workdir."
        )


@contextlib.contextmanager
def _scalars(workdir: Workdir, stage: str, curve: list[Any]) -> Iterator[Callable[[Any], None]]:
    """Logs a point of the curve to TensorBoard."""
    if not parallel.is_leader():
        yield lambda point: None
        return
    from tensorboardX import SummaryWriter

    # TensorBoard hides what an interrupted run logged after its last checkpoint.
    purge = curve[-1]["step"] + 1 if curve else 0
    with SummaryWriter(str(workdir.path / "tensorboard" / stage), purge_step=purge) as writer:

        def log(point: dict[str, Any]) -> None:
            for name in point.keys() - {"step"}:
                writer.add_scalar(f"{stage}/{name}", point[name], point["step"])

        yield log
