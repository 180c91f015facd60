"""A program: take steps and evaluate on whatever devices it has, and save what came of it.

usage: on_devices.py OUT [--coordinator=HOST:PORT --processes=N --process-id=I]
"""

import argparse
import contextlib
import pickle
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np

from fsl_jax.backbones import Backbone
from fsl_jax.cli import cluster
from fsl_jax.config import checks, loading
from fsl_jax.data.feed import Feed
from fsl_jax.data.sampling import Task
from fsl_jax.data.table import Split
from fsl_jax.evaluation.episodes import Protocol, evaluate
from fsl_jax.model import building
from fsl_jax.runtime import caches, parallel
from fsl_jax.training import step
from fsl_jax.training.objectives import Episodic, WholeClass
from fsl_jax.types import Bound

SMALL = {
    "precision": "float32",
    "backbone.widths": (4, 4, 4, 8),
    "backbone.pools": 1,
    "features.size": 8,
    "features.grids": (2, 1),
    "train.ways": 5,
    "train.queries": 1,
    "train.optimizer": "sgd",  # Adam would blow up the rounding of gradients that should be 0
    "train.learning_rate": 0.1,
    "train.backbone_rate": 1.0,
    "train.warmup": 0.0,
}
# 10 images, or 5 episodes of 10: neither 4 nor 8 divides them, and some of 8 get only padding.
CASES = {
    "pretrain": {
        "backbone.name": "resnet12",
        "pretrain.steps": 100_000,
        "pretrain.batch": 10,
        "pretrain.optimizer": "sgd",
        "pretrain.learning_rate": 0.1,
        "pretrain.warmup": 0.0,
        "pretrain.drop_rate": 0.3,
        "pretrain.rotation_weight": 1.0,
        "pretrain.average": 0.9,
        "pretrain.terms.mixed.name": "own_parts:Mixed",
        "pretrain.terms.contrast.name": "own_parts:Contrast",
        "pretrain.augmentations.noise.name": "own_parts:Noise",
    },
    "can": {"train.episodes_per_step": 5},
    "ssformers": {"train.episodes_per_step": 1, "head.attention_dropout": 0.1},
    "maml": {
        "train.episodes_per_step": 5,
        "head.cached_blocks": 3,
        "head.steps": 1,
        "head.learning_rate": 1.0,
    },
}
FIRST_STEP = {"pretrain": 40_000}  # by which DropBlock has its full rate
SPLIT = Split(
    "train",
    np.random.default_rng(0).integers(0, 256, (49, 12, 12, 3), np.uint8),
    tuple("abcdefg"),
    np.full(7, 7),
)


def set_up(case, overrides=None):
    """The objective, and a state whose weights are the same wherever it runs."""
    method = "protonet" if case == "pretrain" else case
    config = loading.load(f"configs/{method}.py", SMALL | CASES[case] | (overrides or {}))
    settings = checks.settings(config)
    model = building.build(settings, len(SPLIT.classes))
    kind, options = (
        (WholeClass, settings.pretrain) if case == "pretrain" else (Episodic, settings.train)
    )
    objective, key, rng = kind(model, options, SPLIT), np.uint32([0, 1]), np.random.default_rng(0)

    def draw(path, leaf):  # much quicker than compiling the initialisers
        around = path[-1].key in ("scale", "var")
        return rng.normal(around, 0.1 if around else 0.3, leaf.shape).astype(leaf.dtype)

    weights = jax.tree.map_with_path(draw, jax.eval_shape(model.init, key))
    state = step.initial_state(objective, weights, key)
    return objective, state._replace(step=np.int32(FIRST_STEP.get(case, 0)))


@contextlib.contextmanager
def backbone_batches():
    """The batch size of each call of a backbone that is traced: one device's work."""
    sizes = []

    def note(call, args, kwargs, context):
        if isinstance(context.module, Backbone) and context.method_name == "__call__":
            sizes.append(len(args[0]))
        return call(*args, **kwargs)

    with nn.intercept_methods(note):
        yield sizes


@contextlib.contextmanager
def compilations():
    """Each program that is lowered, whether or not the compilation cache then has it."""
    lowered = []

    def note(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            lowered.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield lowered
    jax.monitoring.unregister_event_duration_listener(note)


def take_steps(case):
    objective, start = set_up(case)
    images = Feed(SPLIT.images, 0 if case == "can" else np.inf)  # streamed, or on the devices
    stream = step.batches(objective, images, start.key, 0)
    first, *later = (next(stream) for _ in range(3))
    take_step, state = step.make_step(objective), parallel.replicate(start)
    with compilations() as lowered, backbone_batches() as sizes:
        state, metrics = take_step(state, first)
        change = jax.tree.map(np.subtract, jax.device_get(state.weights), start.weights)
        for batch in later:
            state, _ = take_step(state, batch)
    copies = [[np.asarray(s.data) for s in x.addressable_shards] for x in jax.tree.leaves(state)]
    return {
        "change": change,
        "metrics": jax.device_get(metrics),
        "copies": copies,
        "compilations": len(lowered),
        "backbone_batches": sizes,
    }


def evaluation():
    objective, state = set_up("ssformers")
    encoder = Bound(objective.model.encoder, state.weights["encoder"])
    head = Bound(objective.model.head, state.weights["head"])
    with backbone_batches() as sizes:
        accuracies = evaluate(encoder, [head], SPLIT, Protocol((Task(3, 2, 4),), episodes=29))
    return {"accuracies": accuracies, "backbone_batches": sizes}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    cluster.add_arguments(parser)
    arguments = parser.parse_args()
    with caches.compilation_cache(), cluster.joined(arguments):
        outcome = {case: take_steps(case) for case in CASES} | {"evaluation": evaluation()}
        arguments.out.write_bytes(pickle.dumps(outcome | {"devices": jax.device_count()}))
