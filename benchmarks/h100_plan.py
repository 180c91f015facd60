"""Compile each recipe's programs for an H100, on a machine without one, and print what XLA plans.

The figures are a plan, never a measurement. docs/speed.md explains them.

pip install ".[cuda]" && JAX_PLATFORMS=cpu python benchmarks/h100_plan.py --out plan.json
"""

import argparse
import contextlib
import importlib.resources
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import xla_plan
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tabulate import tabulate

from fsl_jax.config import checks, loading, recipes
from fsl_jax.config.settings import STAGES, Settings
from fsl_jax.data.feed import Feed
from fsl_jax.data.settings import FEATURES
from fsl_jax.data.table import Split, class_index
from fsl_jax.evaluation import episodes, inference
from fsl_jax.model import building
from fsl_jax.runtime import devices, parallel
from fsl_jax.training import step
from fsl_jax.training.objectives import Episodic, WholeClass
from fsl_jax.types import Bound

CLASSES, PER_CLASS = 64, 600
COLUMNS = {
    "program": "",
    "memory_gb": "Memory, GB",
    "kernels": "Kernels",
    "traffic_gb": "Traffic, GB",
    "floor_ms": "Floor, ms",
    "convolution_percent": "Needed convolutions, %",
}


class Program(NamedTuple):
    name: str
    call: Callable[[], Any]  # the code that a run would call, which ends in a pmap
    convolution_flops: float = 0.0


class Compiled(Exception):
    """Takes a pmapped function's compiled program out of the code that would have run it."""


def h100() -> Any:
    """JAX's CUDA plugin holds a description of each GPU that XLA knows, as a C string."""
    plugin = importlib.resources.files("jax_plugins.xla_cuda13") / "xla_cuda_plugin.so"
    name = b'device_description_str: "NVIDIA H100 80GB HBM3"'
    before, found, after = plugin.read_bytes().partition(name)
    target = (before.rpartition(b"\0")[2] + found + after.partition(b"\0")[0]).decode()
    described = topologies.get_topology_desc("", "cuda", target_config=target, topology="1x1x1")
    return described.devices[0]


@contextlib.contextmanager
def compiling_for(device: Any) -> Iterator[None]:
    """Within it the host plans for an accelerator, and calling a pmap raises `Compiled`."""
    mesh = Mesh(np.array([device]), (parallel.DEVICES,))
    specs = PartitionSpec(), PartitionSpec(parallel.DEVICES)

    def placed(tree: Any, spec: PartitionSpec) -> Any:
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    def compile_only(mapped: parallel.Mapped, *arguments: Any) -> None:
        def on_device(whole: Any, shares: Any) -> Any:
            return mapped.function(whole, jax.tree.map(lambda x: x[0], shares))

        sharded = jax.shard_map(
            on_device, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=False
        )
        jitted = jax.jit(sharded, donate_argnums=(0,) if mapped.donate else ())
        raise Compiled(jitted.lower(*map(placed, arguments, specs, strict=True)).compile())

    with (
        mock.patch.object(parallel.Mapped, "__call__", compile_only),
        mock.patch.object(devices, "on_cpu", lambda: False),
    ):
        yield


def shipped_recipes() -> list[str]:
    """Every recipe of SSFormers, and those of CAN but for the two from SSFormers' paper."""
    return [
        f"configs/{method}.py:{'mini_imagenet' if name.startswith('paper') else 'cifar_fs'},{name}"
        for method in ("ssformers", "can")
        for name in recipes.RECIPES
        if name != FEATURES and (method == "ssformers" or not name.startswith("paper_"))
    ]


def programs(settings: Settings) -> Iterator[Program]:
    size, key = settings.data.image_size, jax.random.PRNGKey(0)
    images = np.zeros((CLASSES * PER_CLASS, size, size, 3), np.uint8)
    split = Split("train", images, tuple(map(str, range(CLASSES))), np.full(CLASSES, PER_CLASS))
    model = building.build(settings, CLASSES)
    weights = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(model.init, key))
    fraction = settings.data.labeled_fraction

    for stage, kind in zip(STAGES, (WholeClass, Episodic), strict=True):
        if (options := getattr(settings, stage)).steps:
            objective = kind(model, options, split, fraction)
            state = step.initial_state(objective, weights, key)
            inputs = next(step.batches(objective, Feed(images, math.inf), key, 0))
            own = objective.model.encoder
            encoder = Bound(own if own.frozen else own.clone(mirror=False), weights["encoder"])
            # Each convolution has two gradients, which cost as much as it does.
            needed = (1 if encoder.module.frozen else 3) * convolution_flops(encoder, size)
            yield Program(
                f"{stage} step, {objective.images:,} images",
                lambda: step.make_step(objective)(state, inputs),  # noqa: B023 (called at once)
                needed * objective.images,
            )

    encoder, head = Bound(model.encoder, weights["encoder"]), Bound(model.head, weights["head"])
    count, task = inference.images_per_call(model.encoder), settings.eval.tasks[-1]
    preparing = None if task.unlabeled else head
    yield Program(
        f"embedding, {count:,} images",
        lambda: inference.embed(encoder, [preparing], images[:count]),
        convolution_flops(encoder, size) * count,
    )

    def prepared(images: jax.Array) -> Any:
        tokens = model.encoder.apply(encoder.variables, images)
        return model.head.apply(head.variables, tokens, method="prepare") if preparing else tokens

    index = class_index(np.full(20, PER_CLASS), fraction)
    table = jax.eval_shape(prepared, images[: 20 * PER_CLASS])
    features = Feed(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), table), math.inf)
    count, _ = episodes.grouping(features, task, settings.eval.episodes)
    yield Program(
        f"{count:,} test episodes of {task.shots} shot{'s' * (task.shots > 1)}",
        lambda: next(episodes.predictions(head, features, index, task, count)),
    )


def convolution_flops(encoder: Bound, size: int) -> float:
    """Of the encoder's convolutions for one image, by their definition."""
    flops = []

    def count(convolve: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
        result = convolve(*arguments, **options)
        kernel = context.module.variables.get("params", {}).get("kernel")
        if context.method_name == "__call__" and np.ndim(kernel) == 4:
            flops.append(2 * result.size * math.prod(kernel.shape[:3]))
        return result

    with nn.intercept_methods(count):
        image = jax.ShapeDtypeStruct((1, size, size, 3), np.uint8)
        jax.eval_shape(lambda *both: encoder.module.apply(*both), encoder.variables, image)
    return sum(flops)


def plan(program: Program) -> dict[str, Any]:
    try:
        program.call()
    except Compiled as done:
        (compiled,) = done.args
    kernels = xla_plan.kernels(compiled.as_text())
    floor = sum(kernel.seconds for kernel in kernels)
    needed = program.convolution_flops / xla_plan.PEAK_FLOPS["bf16"]
    return {
        "program": program.name,
        "memory_gb": devices.needed_bytes(compiled) / 1e9,
        "kernels": len(kernels),
        "traffic_gb": sum(kernel.bytes for kernel in kernels) / 1e9,
        "floor_ms": 1e3 * floor,
        "convolution_percent": 100 * needed / floor if needed else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.json")
    parser.add_argument("configs", nargs="*", default=shipped_recipes(), metavar="FILE[:SPEC]")
    arguments = parser.parse_args()

    print("A plan for one H100, not a measurement.")
    plans: dict[str, list[dict[str, Any]]] = {}
    with compiling_for(h100()):
        for spec in arguments.configs:
            settings = checks.settings(loading.load(spec, {"precision": "bfloat16"}))
            plans[spec] = [plan(program) for program in programs(settings)]
            rows = [[row[name] for name in COLUMNS] for row in plans[spec]]
            table = tabulate(rows, list(COLUMNS.values()), floatfmt=",.2f", intfmt=",")
            print(f"\n{spec}\n{table}", flush=True)
            arguments.out.write_text(json.dumps(plans, indent=1))


if __name__ == "__main__":
    main()
