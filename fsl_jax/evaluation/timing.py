"""The time per query of CAN's tables: one episode from its pixels, with nothing cached."""

import functools
import time
from typing import Any

import jax
import numpy as np
from jax import Array

from fsl_jax.config.loading import flatten
from fsl_jax.data.sampling import Task
from fsl_jax.errors import UserError
from fsl_jax.evaluation import inference
from fsl_jax.evaluation.results import Row
from fsl_jax.heads.base import prepared
from fsl_jax.runtime import precision
from fsl_jax.types import Bound, Support
from fsl_jax.workdir import Workdir

SECONDS, LEAST_REPEATS = 0.5, 3
TASK_FIELDS = ("ways", "shots", "queries", "unlabeled", "distractors")


def seconds_per_query(workdir: Workdir, row: Row) -> float | None:
    """The median of some repeats, here and now, on noise. None if the model cannot be opened."""
    if not row["ways"]:
        return None
    options = flatten({name: row[name] for name in ("head", "features", "precision")})
    try:
        network = workdir.trained().network.changed(options)
    except UserError:
        return None
    task = Task(*(row[name] for name in TASK_FIELDS))
    encoder, head = network.model.encoder, network.model.head

    @jax.jit
    @precision.exact
    def episode(encoder_variables: Any, head_variables: Any, images: Array) -> Array:
        support, query, unlabeled = task.unpack(encoder.apply(encoder_variables, images))
        bound = head.bind(head_variables)
        ready = prepared(bound, Support.full(support), unlabeled), bound.prepare(query)
        self_training = row["transductive"] == "self_training"
        return inference.score(Bound(head, head_variables), *ready, self_training).logits

    like = encoder.input_like(task.images, network.image_size)
    images = np.random.default_rng(0).integers(0, 256, like.shape).astype(like.dtype)
    arguments = jax.device_put((network.weights["encoder"], network.head.variables, images))
    call = functools.partial(episode, *arguments)
    call().block_until_ready()
    times: list[float] = []
    while len(times) < LEAST_REPEATS or sum(times) < SECONDS:
        started = time.perf_counter()
        call().block_until_ready()
        times.append(time.perf_counter() - started)
    return float(np.median(times)) / (task.ways * task.queries)
