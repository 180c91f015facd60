"""fsl_jax's side of each row, through the functions that its commands call."""

import functools
import math
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from measure import Timing, repeat, seconds
from workloads import CLASSES, Expected, Workload

from fsl_jax import heads, runtime
from fsl_jax.config import checks
from fsl_jax.data.feed import Feed
from fsl_jax.data.table import class_index
from fsl_jax.evaluation import assessment
from fsl_jax.evaluation.episodes import Protocol, evaluate, grouping, predictions
from fsl_jax.heads.variables import init_variables
from fsl_jax.model import building
from fsl_jax.runtime import devices, parallel, precision
from fsl_jax.runtime.memory import reusing_freed_memory
from fsl_jax.training import step
from fsl_jax.training.objectives import Episodic, Objective, WholeClass
from fsl_jax.types import Bound, Scores, Support

COMPILE_EVENTS = ("jaxpr_to_mlir_module_duration", "backend_compile_duration")


def _as_the_command_line(measure: Callable[..., Timing]) -> Callable[..., Timing]:
    """With its allocator, but without its compilation cache, so that compiling is timed."""

    @functools.wraps(measure)
    def wrapped(*arguments: Any) -> Timing:
        with reusing_freed_memory():
            timing = measure(*arguments)
        timing.peak_bytes = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
        return timing

    return wrapped


def device(tiny: bool) -> dict[str, Any]:
    runtime.reuse_freed_memory()
    size = 64 if tiny else 2048 if devices.on_cpu() else 8192
    dtype = precision.compute_dtype("auto")
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    square = jax.jit(lambda x: precision.einsum("ij,jk->ik", x, x, dtype))
    fastest = min(repeat(lambda: square(matrix).block_until_ready(), 0 if tiny else 1).seconds)
    return {
        "devices": devices.describe(),
        "accelerator": not devices.on_cpu(),
        "cores": os.cpu_count(),
        "jax": jax.__version__,
        "dtype": jnp.dtype(dtype).name,
        "matmul_peak_flops": 2 * size**3 / fastest * jax.device_count(),
    }


def _model(work: Workload, **changes: Any) -> tuple[building.Model, Any]:
    config = work.config()
    config.update_from_flattened_dict(changes)
    model = building.build(checks.settings(config), CLASSES)
    return model, jax.device_get(model.init(jax.random.PRNGKey(0)))


def _head(work: Workload, token_shape: tuple[int, ...]) -> Bound:
    head = heads.build(**work.config(full_size=True).head.to_dict())
    init = jax.jit(lambda key: init_variables(head, key, token_shape))
    return Bound(head, jax.device_get(init(jax.random.PRNGKey(0))))


def _scores(work: Workload, head: Bound, tokens: Any) -> Scores:
    support, query, _ = work.task.unpack(tokens)
    return heads.score(head.module.bind(head.variables), Support.full(support), query)


def expected(work: Workload, from_pixels: bool) -> Expected:
    with jax.default_matmul_precision("highest"):
        if from_pixels:
            model, weights = _model(work, precision="float32")
            images = work.split().images[: work.task.images]
            tokens = np.asarray(jax.jit(model.encoder.apply)(weights["encoder"], images))
            head = Bound(model.head, weights["head"])
        else:
            tokens = work.features(work.task.images)
            head = _head(work, tokens.shape[1:])
            weights = {"head": head.variables}
        logits, extras = jax.device_get(jax.jit(functools.partial(_scores, work, head))(tokens))
    kept = float(extras["kept"].mean()) if "kept" in extras else None
    return Expected(weights, images[:4] if from_pixels else None, tokens, logits, kept)


@_as_the_command_line
def test_episodes(work: Workload, repeats: int, episodes: int) -> Timing:
    """From the test split's pixels to the accuracy of every episode."""
    model, weights = _model(work)
    encoder, head = Bound(model.encoder, weights["encoder"]), model.bound_head(weights)
    split, protocol = work.split(), Protocol((work.task,), episodes)
    compiling: list[float] = []

    def listen(event: str, duration_secs: float, **kwargs: Any) -> None:
        if event.endswith(COMPILE_EVENTS):
            compiling.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    test = functools.partial(evaluate, encoder, [head], split, protocol)
    times = [seconds(test) for _ in range(repeats)]
    times[0] -= sum(compiling)
    timing = Timing(times, sum(compiling))
    # Nearly all of an uncached episode's operations are the encoder's.
    if flops := assessment.episode_flops(encoder, head, work.task, split.images.shape[1]):
        timing.flops = flops / work.task.images * len(split.images)
    return timing


@_as_the_command_line
def head_on_cached_features(work: Workload) -> Timing:
    """Sampling, gathering, scoring and counting, and the head's work on each image, done once."""
    tokens = work.features()
    head = _head(work, tokens.shape[1:])
    prepare = jax.jit(precision.exact(functools.partial(head.module.apply, method="prepare")))
    chunks = tokens.reshape(-1, CLASSES * 2, *tokens.shape[1:])
    jax.block_until_ready(prepare(head.variables, chunks[0]))
    once, parts = 0.0, []
    for chunk in chunks:
        chunk, started = jax.block_until_ready(jax.device_put(chunk)), time.perf_counter()
        part = jax.block_until_ready(prepare(head.variables, chunk))
        once += time.perf_counter() - started
        parts.append(jax.device_get(part))
    del tokens, chunks
    table = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
    del parts
    features = Feed(table, math.inf)
    del table
    index, total = class_index(np.full(CLASSES, work.machine.per_class)), work.machine.episodes

    def run(episodes: int) -> None:
        for episode, guess, _ in predictions(head, features, index, work.task, episodes):
            (guess == episode.labels).mean(1)

    batch, _ = grouping(features, work.task, total)
    compiling = seconds(lambda: run(batch))
    # Enough calls that the first, which runs alone, counts for little.
    calls = max(int(work.machine.budget / 2 / seconds(lambda: run(batch))), 13)
    episodes = batch * min(calls, total // batch)
    timing = repeat(lambda: run(episodes), work.machine.budget, total / episodes)
    timing.seconds = [each + once for each in timing.seconds]
    timing.compile_seconds, timing.extrapolated = compiling, episodes + batch <= total
    return timing


@_as_the_command_line
def training_step(work: Workload) -> Timing:
    """Sampling, augmentation, patches, forward, backward and update."""
    model, weights = _model(work)
    split, key = work.split(), jax.random.PRNGKey(0)
    settings = checks.settings(work.config())
    objective: Objective = Episodic(model, settings.train, split)
    if work.pretraining:
        objective = WholeClass(model, settings.pretrain, split)
    state = parallel.replicate(step.initial_state(objective, weights, key))
    batches = step.batches(objective, Feed(split.images, math.inf), key, 0)
    started = time.perf_counter()
    take_step = step.fitting_step(objective, state, next(batches))
    compiling = time.perf_counter() - started
    count = 10 if devices.steps_ahead() else 1

    def run() -> None:
        nonlocal state
        for _ in range(count):
            state, metrics = take_step(state, next(batches))
        jax.block_until_ready((state, metrics))

    timing = repeat(run, work.machine.budget, 1 / count)
    timing.compile_seconds += compiling
    # The backward pass costs two forward passes. What rematerialisation repeats is not counted.
    encoder, task = Bound(objective.model.encoder, weights["encoder"]), settings.train.task
    head = assessment.BASELINE if work.pretraining else Bound(model.head, weights["head"])
    if flops := assessment.episode_flops(encoder, head, task, split.images.shape[1]):
        timing.flops = 3 * flops * objective.images / task.images
    return timing


@_as_the_command_line
def validation(work: Workload) -> Timing:
    """One validation of the `small` recipe's size, as training repeats it."""
    model, weights = _model(work)
    encoder, head = Bound(model.encoder, weights["encoder"]), Bound(model.head, weights["head"])
    episodes = max(work.machine.episodes // 10, 1)
    split, protocol = work.split(), Protocol((work.task,), episodes, images_per_class=120)
    return repeat(lambda: evaluate(encoder, [head], split, protocol), 0)
