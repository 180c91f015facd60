"""The training step, for every stage and method."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from fsl_jax import optimizers, parallel
from fsl_jax.data.augment import Augment
from fsl_jax.data.feed import Feed, Rows
from fsl_jax.objectives import Batch, Metrics, Objective
from fsl_jax.types import Training, Weights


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


def _trained(objective: Objective, weights: Weights) -> dict[str, Any]:
    parts = objective.parts if objective.encoder.frozen else ("encoder", *objective.parts)
    return {part: weights[part].get("params", {}) for part in parts}


def initial_state(objective: Objective, weights: Weights, key: Array) -> State:
    """On the host."""
    weights = jax.device_get(weights)
    optimizer = jax.jit(optimizers.optimizer(objective.options).init)(_trained(objective, weights))
    average = weights if objective.options.average else None
    return jax.device_get(State(np.int32(0), key, weights, optimizer, average))


def batches(objective: Objective, images: Feed, key: Any, first: int) -> Iterator[Any]:
    """The second argument of step `first`, and of those after it."""

    def fetch(batch: Batch) -> tuple[Rows, Any]:
        return images.rows(batch[0]), jax.tree.map(parallel.to_each, batch[1])

    sampling_key = jax.random.split(key)[0]
    return images.map(fetch, objective.batches(sampling_key, first))


def make_step(objective: Objective) -> Any:
    """(state, batch) -> (state, metrics), pmapped. The old state's buffers are reused."""
    options = objective.options
    optimizer, augment = optimizers.optimizer(options), Augment(**options.augment)

    def step(state: State, batch: tuple[Rows, Any]) -> tuple[State, Metrics]:
        rows, labels = batch
        step_key = jax.random.fold_in(jax.random.split(state.key)[1], state.step)
        keys = jax.random.split(step_key, 1 + 2 * objective.images)
        augment_keys, encoder_keys = jnp.split(keys[1:], 2)
        mine, real = parallel.my_share(objective.images)
        size = objective.encoder.input_size(rows.table.shape[1])
        images = jax.vmap(lambda x, key: augment(x, key, size))(rows.take(), augment_keys[mine])
        training = Training(
            encoder_keys[mine], real, state.step, options.drop_rate, (parallel.DEVICES,)
        )

        def loss(params: dict[str, Any]) -> tuple[Array, Any]:
            weights = _with_params(state.weights, params)
            metrics, statistics = objective.loss(weights, images, labels, training, keys[0])
            return metrics["loss"], (metrics, statistics)

        params = _trained(objective, state.weights)
        gradients, (metrics, statistics) = jax.grad(loss, has_aux=True)(params)
        gradients, metrics = parallel.total((gradients, metrics))
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, params)
        weights = _with_params(state.weights, optax.apply_updates(params, updates))
        weights = {part: {**own, **statistics.get(part, {})} for part, own in weights.items()}

        average = state.average
        if average is not None:
            # The decay starts low, so that the initial weights do not linger in the average.
            decay = jnp.minimum(options.average, (1 + state.step) / (10 + state.step))
            average = optax.incremental_update(weights, average, 1 - decay)
        return State(state.step + 1, state.key, weights, optimizer_state, average), metrics

    return parallel.pmap(step, donate=True)


def _with_params(weights: Weights, params: Any) -> Weights:
    return weights | {part: weights[part] | {"params": own} for part, own in params.items() if own}
