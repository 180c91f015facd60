"""fsl_jax's side of each row, through the functions that its commands call."""

import functools
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from measure import Timing, repeat, seconds
from workloads import CLASSES, EPISODES, PER_CLASS, Expected, Workload

from fsl_jax import heads, runtime
from fsl_jax.config import checks
from fsl_jax.data.feed import Feed
from fsl_jax.data.table import class_index
from fsl_jax.evaluation import assessment
from fsl_jax.evaluation.episodes import Protocol, episodes_per_call, evaluate, predictions
from fsl_jax.heads.variables import init_variables
from fsl_jax.model import building
from fsl_jax.runtime import devices, parallel, precision
from fsl_jax.training import step
from fsl_jax.training.objectives import Episodic
from fsl_jax.types import Bound, Support

COMPILE_EVENTS = ("jaxpr_to_mlir_module_duration", "backend_compile_duration")


def _as_the_command_line(measure: Callable[..., Timing]) -> Callable[..., Timing]:
    """With its allocator, but without its compilation cache, so that compiling is timed."""

    @functools.wraps(measure)
    def wrapped(*arguments: Any) -> Timing:
        runtime.reuse_freed_memory()
        timing = measure(*arguments)
        timing.peak_bytes = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
        return timing

    return wrapped


def device() -> dict[str, Any]:
    runtime.reuse_freed_memory()
    size, dtype = 2048 if devices.on_cpu() else 8192, precision.compute_dtype("auto")
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    square = jax.jit(lambda x: precision.einsum("ij,jk->ik", x, x, dtype))
    fastest = min(repeat(lambda: square(matrix).block_until_ready(), 1.0).seconds)
    return {
        "devices": devices.describe(),
        "accelerator": not devices.on_cpu(),
        "cores": os.cpu_count(),
        "jax": jax.__version__,
        "matmul_dtype": jnp.dtype(dtype).name,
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


def _logits(work: Workload, head: Bound, tokens: Any) -> jax.Array:
    support, query, _ = work.task.unpack(tokens)
    return heads.score(head.module.bind(head.variables), Support.full(support), query).logits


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
        logits = np.asarray(jax.jit(functools.partial(_logits, work, head))(tokens))
    return Expected(weights, images[:4] if from_pixels else None, tokens, logits)


@_as_the_command_line
def test_episodes(work: Workload, repeats: int, episodes: int = EPISODES) -> Timing:
    """From the test split's pixels to the accuracy of every episode."""
    model, weights = _model(work)
    encoder, head = Bound(model.encoder, weights["encoder"]), Bound(model.head, weights["head"])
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
    chunks = tokens.reshape(100, -1, *tokens.shape[1:])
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
    index = class_index(np.full(CLASSES, PER_CLASS))

    def run(episodes: int) -> None:
        for episode, guess in predictions(head, features, index, work.task, episodes):
            (guess == episode.labels).mean(1)

    batch = episodes_per_call(features, work.task, EPISODES)
    compiling = seconds(lambda: run(batch))
    episodes = int(np.clip(work.budget / 3 / seconds(lambda: run(batch)), 1, EPISODES // batch))
    episodes *= batch
    timing = repeat(lambda: run(episodes), work.budget, EPISODES / episodes)
    timing.seconds = [each + once for each in timing.seconds]
    timing.compile_seconds, timing.extrapolated = compiling, episodes + batch <= EPISODES
    return timing


@_as_the_command_line
def training_step(work: Workload) -> Timing:
    """Sampling, augmentation, patches, forward, backward and update."""
    model, weights = _model(work)
    split, key = work.split(), jax.random.PRNGKey(0)
    objective = Episodic(model, checks.settings(work.config()).train, split)
    state = parallel.replicate(step.initial_state(objective, weights, key))
    take_step = step.make_step(objective)
    batches = step.batches(objective, Feed(split.images, math.inf), key, 0)
    count = 10 if work.accelerator else 2

    def run() -> None:
        nonlocal state
        for _ in range(count):
            state, metrics = take_step(state, next(batches))
        jax.block_until_ready((state, metrics))

    timing = repeat(run, work.budget, 1 / count)
    # The backward pass costs two forward passes. What rematerialisation repeats is not counted.
    encoder, head = Bound(model.encoder, weights["encoder"]), Bound(model.head, weights["head"])
    if flops := assessment.episode_flops(
        encoder, head, objective.options.task, split.images.shape[1]
    ):
        timing.flops = 3 * flops * objective.options.episodes_per_step
    return timing


@_as_the_command_line
def validation(work: Workload) -> Timing:
    """One validation of the `small` recipe's size, as training repeats it."""
    model, weights = _model(work)
    encoder, head = Bound(model.encoder, weights["encoder"]), Bound(model.head, weights["head"])
    split, protocol = work.split(), Protocol((work.task,), 1000, images_per_class=120)
    return repeat(lambda: evaluate(encoder, [head], split, protocol), 0)


def commands() -> dict[str, Timing]:
    """From the shell: a run of one step in each stage, so nearly all start-up and compilation."""
    one_step = ["--config=configs/ssformers.py", "--config.eval.episodes=100"]
    one_step += ["--config.pretrain.steps=1", "--config.train.steps=1"]
    with tempfile.TemporaryDirectory() as folder:
        runs = {
            "--help": ["--help"],
            "one-step run, empty caches": [*one_step, f"--workdir={folder}/cold"],
            "one-step run, warm caches": [*one_step, f"--workdir={folder}/warm"],
        }
        run = functools.partial(
            subprocess.run,
            check=True,
            capture_output=True,
            env=os.environ | {"FSL_JAX_CACHE": folder},
        )
        return {
            name: Timing(
                [seconds(functools.partial(run, [sys.executable, "-m", "fsl_jax.main", *words]))]
            )
            for name, words in runs.items()
        }
