"""Test a trained model as the options under `eval` say, beside ProtoNet on the same features."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from fsl_jax import heads
from fsl_jax.data.sampling import Task
from fsl_jax.data.table import Dataset
from fsl_jax.evaluation import results
from fsl_jax.evaluation.episodes import Protocol, evaluate
from fsl_jax.evaluation.inference import with_training_mean
from fsl_jax.evaluation.intervals import mean_and_interval
from fsl_jax.heads.protonet import ProtoNet
from fsl_jax.model.network import Network
from fsl_jax.runtime import devices
from fsl_jax.runtime.console import say
from fsl_jax.types import Bound, Support
from fsl_jax.workdir import Workdir

BASELINE = Bound(ProtoNet(metric="cosine", scale=10.0), {})


def assess(
    network: Network, dataset: Dataset, workdir: Workdir, caveat: str = ""
) -> list[results.Row]:
    """Adds its rows to the run's results, and prints them. `caveat` qualifies the recipe."""
    settings, encoder = network.settings, network.encoder
    plan, split = Protocol.for_test(settings), dataset.splits[settings.eval.split]
    head = with_training_mean(encoder, network.head, dataset.splits["train"].images)
    own, baseline = evaluate(encoder, [head, BASELINE], split, plan, settings.eval.self_training)
    transductive = "self_training" if settings.eval.self_training else None
    parameters = [part.variables.get("params") for part in (encoder, head)]
    rows = []
    for task, values, others in zip(plan.tasks, own, baseline, strict=True):
        versus = (*mean_and_interval(others), *mean_and_interval(values - others))
        names = ("accuracy", "ci95", "difference", "difference_ci95")
        rows.append(
            {
                "method": settings.method,
                "dataset": dataset.name,
                "recipe": settings.recipe,
                "caveat": caveat,
                "split": split.name,
                **dataclasses.asdict(task),
                "episodes": plan.episodes,
                "transductive": settings.head.name if head.module.transductive else transductive,
                **dict(zip(names, mean_and_interval(values), strict=False)),
                "protonet": dict(zip(names, versus, strict=True)),
                "backbone": settings.backbone.name,
                "features": dataclasses.asdict(settings.features),
                "head": {"name": settings.head.name, **settings.head.options},
                "parameters": sum(leaf.size for leaf in jax.tree.leaves(parameters)),
                "flops": episode_flops(encoder, head, task, split.images.shape[1]),
                "seed": plan.seed,
                "images_per_class": plan.images_per_class,
                "labeled_fraction": plan.labeled_fraction,
                "corruption": plan.corruption,
                "fingerprint": dataset.fingerprint,
                "precision": jnp.dtype(encoder.module.dtype).name,
                "device": devices.describe(),
            }
        )
    results.add(workdir, rows, list(own))
    say(
        f"\n{dataset.name}, {split.name} classes, recipe {settings.recipe}: accuracy in percent "
        f"over {plan.episodes:,} episodes, with 95% intervals\n\n{results.table(rows)}\n\n"
        f"Results are in {workdir.path / 'results.json'}"
    )
    if caveat:
        say(f"note: {caveat}")
    return rows


def episode_flops(encoder: Bound, head: Bound, task: Task, image_size: int) -> int | None:
    """XLA's count for one inductive episode from its pixels, with nothing cached.

    A multiply-add is two. A loop's body counts once. None where the backend gives no count.
    """
    plain = encoder.module
    if plain.dtype != jnp.float32:  # XLA would count each rounding as an operation
        plain = plain.clone(backbone=plain.backbone.clone(dtype=jnp.float32))

    def episode(encoder_variables: Any, head_variables: Any, images: jax.Array) -> jax.Array:
        support, query, unlabeled = task.unpack(plain.apply(encoder_variables, images))
        bound = head.module.bind(head_variables)
        return heads.score(bound, Support.full(support), query, unlabeled).logits

    images = jax.ShapeDtypeStruct((task.images, image_size, image_size, 3), jnp.uint8)
    variables = jax.device_get((encoder.variables, head.variables))
    with jax.default_device(_counting_device()):
        traced = jax.jit(episode).trace(*variables, images)
        # As for a TPU, whose convolutions are the plain ones that the papers count.
        cost = traced.lower(lowering_platforms=("tpu",)).cost_analysis()
    return int(cost["flops"]) if cost and "flops" in cost else None


def _counting_device() -> Any:
    """The GPU and TPU backends count only what they have compiled, so ask the CPU's."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out
        return None
