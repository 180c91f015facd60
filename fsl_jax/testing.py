"""Test a trained model as `config.eval` says, beside ProtoNet on the same features."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from fsl_jax import results, runtime
from fsl_jax.config import checks
from fsl_jax.console import say
from fsl_jax.data.sampling import Task
from fsl_jax.data.table import Dataset
from fsl_jax.evaluate import Protocol, evaluate, mean_and_interval
from fsl_jax.heads.protonet import ProtoNet
from fsl_jax.inference import Bound, with_training_mean
from fsl_jax.model import Model
from fsl_jax.types import Support, Weights
from fsl_jax.workdir import Workdir

BASELINE = Bound(ProtoNet(metric="cosine", scale=10.0), {})


def protocol(config: ConfigDict) -> Protocol:
    e = config.eval
    tasks = tuple(
        Task(e.ways, shots, e.queries, e.unlabeled, e.distractors, e.dirichlet) for shots in e.shots
    )
    return Protocol(
        tasks,
        e.episodes,
        e.seed,
        e.images_per_class,
        config.data.labeled_fraction,
        e.corruption,
        config.data.device_gb,
    )


def check(dataset: Dataset, split: str, plan: Protocol) -> None:
    for task in sorted(plan.tasks, key=lambda task: -task.shots):
        checks.check_split(
            dataset.splits[split], task, "eval", plan.labeled_fraction, plan.images_per_class
        )


def run_test(
    config: ConfigDict,
    model: Model,
    weights: Weights,
    dataset: Dataset,
    workdir: Workdir,
    caveat: str = "",
) -> list[results.Row]:
    """Adds its rows to the run's results, and prints them. `caveat` qualifies the recipe."""
    plan, split = protocol(config), dataset.splits[config.eval.split]
    encoder, head = Bound(model.encoder, weights["encoder"]), Bound(model.head, weights["head"])
    head = with_training_mean(encoder, head, dataset.splits["train"].images)
    own, baseline = evaluate(encoder, [head, BASELINE], split, plan, config.eval.self_training)
    transductive = "self_training" if config.eval.self_training else None
    parameters = [weights[part].get("params") for part in ("encoder", "head")]
    rows = []
    for task, values, others in zip(plan.tasks, own, baseline, strict=True):
        versus = (*mean_and_interval(others), *mean_and_interval(values - others))
        names = ("accuracy", "ci95", "difference", "difference_ci95")
        rows.append(
            {
                "method": config.method,
                "dataset": dataset.name,
                "recipe": config.recipe,
                "caveat": caveat,
                "split": split.name,
                **dataclasses.asdict(task),
                "episodes": plan.episodes,
                "transductive": config.head.name if model.head.transductive else transductive,
                **dict(zip(names, mean_and_interval(values), strict=False)),
                "protonet": dict(zip(names, versus, strict=True)),
                "backbone": config.backbone.name,
                "features": config.features.to_dict(),
                "head": config.head.to_dict(),
                "parameters": sum(leaf.size for leaf in jax.tree.leaves(parameters)),
                "flops": episode_flops(encoder, head, task, split.images.shape[1]),
                "seed": plan.seed,
                "images_per_class": plan.images_per_class,
                "labeled_fraction": plan.labeled_fraction,
                "corruption": plan.corruption,
                "fingerprint": dataset.fingerprint,
                "precision": jnp.dtype(model.encoder.backbone.dtype).name,
                "device": runtime.describe_devices(),
            }
        )
    results.add(workdir, rows, list(own))
    say(
        f"\n{dataset.name}, {split.name} classes, recipe {config.recipe}: accuracy in percent over "
        f"{plan.episodes:,} episodes, with 95% intervals\n\n{results.table(rows)}\n\n"
        f"Results are in {workdir.path / 'results.json'}"
    )
    if caveat:
        say(f"note: {caveat}")
    return rows


def episode_flops(encoder: Bound, head: Bound, task: Task, image_size: int) -> int | None:
    """XLA's count for one inductive episode from its pixels, with nothing cached.

    A multiply-add is two. A loop's body counts once. None where the backend gives no count.
    """

    def episode(encoder_variables: Any, head_variables: Any, images: jax.Array) -> jax.Array:
        support, query, unlabeled = task.unpack(encoder.module.apply(encoder_variables, images))
        bound = head.module.bind(head_variables)
        return bound(*bound.prepare_episode(Support.full(support), query, unlabeled)).logits

    images = jax.ShapeDtypeStruct((task.images, image_size, image_size, 3), jnp.uint8)
    variables = jax.device_get((encoder.variables, head.variables))
    with jax.default_device(_counting_device()):
        cost = jax.jit(episode).lower(*variables, images).cost_analysis()
    return int(cost["flops"]) if cost and "flops" in cost else None


def _counting_device() -> Any:
    """The GPU and TPU backends count only what they have compiled, so ask the CPU's."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out
        return None
