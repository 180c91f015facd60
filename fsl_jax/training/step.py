"""The training step, for every stage and method."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from fsl_jax.data.feed import Feed, Rows
from fsl_jax.runtime import devices, overlap, parallel
from fsl_jax.runtime.console import say
from fsl_jax.runtime.memory import ran_out
from fsl_jax.runtime.threads import map_ahead
from fsl_jax.training import optimizers
from fsl_jax.training.batch import Metrics
from fsl_jax.training.objectives import Drawn, Labels, Objective
from fsl_jax.training.terms import AVERAGE
from fsl_jax.types import MODEL_PARTS, Weights


class State(NamedTuple):
    step: Any
    key: Any  # the stage's; a step's randomness follows from it and the step's number
    weights: Weights
    optimizer: Any
    average: Weights | None  # a moving average of the weights, if the stage keeps one

    @property
    def candidate(self) -> Weights:
        """The weights that validation judges."""
        return self.average or self.weights


class Inputs(NamedTuple):
    """What a step is given on each device, beside the state."""

    rows: Rows
    labels: Labels
    teachers: dict[str, Weights]


class Descent(NamedTuple):
    """What one batch asks of the weights."""

    gradients: dict[str, Any]
    metrics: Metrics
    statistics: dict[str, Any]  # BatchNorm's, after the batch


def initial_state(objective: Objective, weights: Weights, key: Array) -> State:
    """A stage's first state, on the host. Its terms start afresh, and earlier ones are dropped."""
    weights = jax.device_get({part: weights[part] for part in MODEL_PARTS})
    if objective.options.steps:
        weights |= jax.device_get(objective.init_terms(weights, key))
    optimizer = jax.jit(optimizers.optimizer(objective.options).init)(_trained(objective, weights))
    average = weights if objective.options.average else None
    return jax.device_get(State(np.int32(0), key, weights, optimizer, average))


def batches(objective: Objective, images: Feed, key: Any, first: int) -> Iterator[Any]:
    """The second argument of step `first`, and of those after it."""
    teachers = parallel.share_whole(objective.teacher_weights)

    def fetch(drawn: Drawn) -> Inputs:
        rows, labels = drawn
        return Inputs(images.rows(rows), jax.tree.map(parallel.to_each, labels), teachers)

    each, count = images.map(fetch, draws(objective, key, first)), objective.options.accumulate
    return each if count == 1 else zip(*[each] * count, strict=False)


def draws(objective: Objective, key: Any, first: int) -> Iterator[Drawn]:
    """The batches that the stage with this key draws from step `first` on."""
    return objective.draw(jax.random.split(key)[0], first * objective.options.accumulate)


def fitting_step(objective: Objective, state: State, inputs: Any) -> Step:
    """`make_step`'s step. If that does not fit in a device, one that recomputes its activations.

    Recomputing costs a third more arithmetic, and changes no result.
    """
    take_step, encoder = make_step(objective), objective.whole_model.encoder
    if getattr(encoder.backbone, "remat", True) or encoder.frozen:
        return take_step
    try:
        too_large = devices.needed_bytes(take_step.compiled(state, inputs)) > devices.memory_bytes()
    except RuntimeError as error:  # a TPU's compiler refuses such a program itself
        if not (too_large := ran_out(error)):
            raise
    if not int(parallel.highest(int(too_large))):
        return take_step
    say(f"{objective.stage}: recomputing activations, so that a step fits in memory")
    encoder = encoder.clone(backbone=encoder.backbone.clone(remat=True))
    model = dataclasses.replace(objective.whole_model, encoder=encoder)
    return make_step(dataclasses.replace(objective, whole_model=model))


class Accumulating:
    """A step on the mean gradient of several batches, each with its own BatchNorm statistics.

    A small batch stays in a CPU's cache, and each core can take one.
    """

    def __init__(self, objective: Objective) -> None:
        def descent(state: State, share: tuple[Inputs, Array]) -> Descent:
            inputs, number = share
            key = jax.random.fold_in(_step_key(state), number)
            return _descent(objective, state, inputs, key)

        def update(whole: tuple[State, list[Descent]], _: Any) -> tuple[State, Metrics]:
            state, descents = whole
            return _update(objective, state, jax.tree.map(_mean, *descents))

        self._descent, self._update = parallel.Mapped(descent), parallel.Mapped(update)
        self._at_once = 0

    def __call__(self, state: State, batches: Sequence[Inputs]) -> tuple[State, Metrics]:
        def descend(share: Any) -> Descent:
            return jax.block_until_ready(self._descent(state, share))

        self._at_once = self._at_once or overlap.calls_at_once(self.compiled(state, batches))
        descents = list(map_ahead(descend, _numbered(batches), self._at_once))
        return self._update((state, descents), parallel.to_each(np.zeros(())))

    def compiled(self, state: State, batches: Sequence[Inputs]) -> Any:
        """The program for one of the batches."""
        return self._descent.compiled(state, _numbered(batches)[0])


Step = parallel.Mapped | Accumulating


def make_step(objective: Objective) -> Step:
    """(state, one of `batches`) -> (state, metrics), pmapped. The old state may be overwritten."""
    if objective.options.accumulate > 1:
        return Accumulating(objective)

    def step(state: State, inputs: Inputs) -> tuple[State, Metrics]:
        return _update(objective, state, _descent(objective, state, inputs, _step_key(state)))

    return parallel.Mapped(step, donate=True)


def _step_key(state: State) -> Array:
    return jax.random.fold_in(jax.random.split(state.key)[1], state.step)


def _descent(objective: Objective, state: State, inputs: Inputs, key: Array) -> Descent:
    stored, axes, parts = inputs.rows.take(), (parallel.DEVICES,), objective.parts

    def loss(params: dict[str, Any]) -> tuple[Array, Any]:
        weights = _with(state.weights, "params", params)
        batch = objective.batch(weights, stored, inputs.labels, key, state.step, axes)
        metrics = objective.loss(batch, inputs.teachers | {AVERAGE: state.candidate})
        return metrics["loss"], (metrics, _collection(batch.weights, "batch_stats", parts))

    gradients, rest = jax.grad(loss, has_aux=True)(_trained(objective, state.weights))
    # Our BatchNorm's statistics agree between devices already. Those of Flax's do not.
    return parallel.mean(Descent(gradients, *rest))


def _update(objective: Objective, state: State, descent: Descent) -> tuple[State, Metrics]:
    options, params = objective.options, _trained(objective, state.weights)
    optimizer = optimizers.optimizer(options, objective.model.encoder.dtype)
    updates, optimizer_state = optimizer.update(descent.gradients, state.optimizer, params)
    weights = _with(state.weights, "params", optax.apply_updates(params, updates))
    weights = _with(weights, "batch_stats", descent.statistics)

    average = state.average
    if average is not None:
        # The decay starts low, so that the initial weights do not linger in the average.
        decay = jnp.minimum(options.average, (1 + state.step) / (10 + state.step))
        average = optax.incremental_update(weights, average, 1 - decay)
        average = optax.tree.cast_like(average, weights)  # a term may keep a counter
    return State(state.step + 1, state.key, weights, optimizer_state, average), descent.metrics


def _numbered(batches: Sequence[Inputs]) -> list[tuple[Inputs, np.ndarray]]:
    return [(inputs, parallel.to_each(np.array(i, np.int32))) for i, inputs in enumerate(batches)]


def _mean(*values: Array) -> Array:
    """A whole number, such as a term's counter, stays one."""
    return jnp.asarray(sum(values) / len(values), values[0].dtype)


def _trained(objective: Objective, weights: Weights) -> dict[str, Any]:
    return _collection(weights, "params", objective.parts)


def _collection(weights: Weights, name: str, parts: Iterable[str]) -> dict[str, Any]:
    """One Flax collection of each of these parts that has it."""
    return {part: weights[part][name] for part in parts if name in weights.get(part, {})}


def _with(weights: Weights, name: str, collections: Any) -> Weights:
    return weights | {part: weights[part] | {name: own} for part, own in collections.items()}
