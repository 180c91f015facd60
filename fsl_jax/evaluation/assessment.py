"""Test a trained model as the options under `eval` say, beside ProtoNet on the same features."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fsl_jax import heads
from fsl_jax.config.settings import FeatureSettings
from fsl_jax.data.sampling import Task
from fsl_jax.data.table import Dataset
from fsl_jax.evaluation import results
from fsl_jax.evaluation.episodes import Protocol, outcomes
from fsl_jax.evaluation.inference import with_training_mean
from fsl_jax.evaluation.intervals import Outcome
from fsl_jax.heads.base import Figure
from fsl_jax.heads.protonet import ProtoNet
from fsl_jax.learners.base import Learner
from fsl_jax.model.network import Network
from fsl_jax.runtime import devices
from fsl_jax.runtime.console import say
from fsl_jax.types import Bound, Support
from fsl_jax.workdir import Workdir

BASELINE = Bound(ProtoNet(metric="cosine", scale=10.0), {})


class Validity(NamedTuple):
    notes: list[str]  # all that a reader of the results should know
    comparable: bool  # with published figures
    caveat: str  # the note on the recipe, if there is one

    def say(self) -> None:
        for note in self.notes:
            say(f"note: {note}")


def assess(
    network: Network, dataset: Dataset, workdir: Workdir | None, validity: Validity
) -> list[results.Row]:
    """Prints its rows, and adds them to the results in `workdir`."""
    rows, own = measure(network, dataset, validity)
    settings = network.settings
    split = dataset.splits[settings.eval.split]
    say(
        f"\n{dataset.name}, {len(split.classes):,} {split.name} classes, recipe {settings.recipe}: "
        f"accuracy in percent over {settings.eval.episodes:,} episodes\n\n{results.table(rows)}\n\n"
        f"{results.INTERVALS}"
    )
    validity.say()
    if workdir:
        results.add(workdir, rows, own)
        say(f"Results are in {workdir.path / 'results.json'}")
    return rows


def measure(
    network: Network, dataset: Dataset, validity: Validity
) -> tuple[list[results.Row], list[Outcome]]:
    """A row of results for each task, and the outcome behind it."""
    settings, encoder = network.settings, network.encoder
    plan, split = Protocol.for_test(settings), dataset.splits[settings.eval.split]
    head = with_training_mean(encoder, network.head, dataset.splits["train"].images)
    if encoder.module.blocks is None:
        own, baseline = outcomes(
            encoder, [head, BASELINE], split, plan, settings.eval.self_training
        )
    else:  # a learner's tokens are from halfway through the backbone
        (own,) = outcomes(encoder, [head], split, plan, settings.eval.self_training)
        (baseline,) = outcomes(network.whole_encoder, [BASELINE], split, plan)
    transductive = "self_training" if settings.eval.self_training else None
    parameters = [part.variables.get("params") for part in (encoder, head)]
    features = dataclasses.asdict(settings.features)
    for name in ("mirror", "patch_ratio"):  # so that a row replaces the same one of format 1
        if getattr(encoder.module, name) == getattr(FeatureSettings, name):
            del features[name]
    rows = []
    for task, outcome, others in zip(plan.tasks, own, baseline, strict=True):
        versus = dict(zip(results.ACCURACY, others.summary(), strict=True))
        versus |= zip(results.DIFFERENCE, outcome.minus(others).summary(), strict=True)
        rows.append(
            {
                "method": settings.method,
                "dataset": dataset.name,
                "source": Path(settings.data.path).name,
                "recipe": settings.recipe,
                **validity._asdict(),
                "split": split.name,
                **dataclasses.asdict(task),
                "episodes": plan.episodes,
                "transductive": settings.head.name if head.module.transductive else transductive,
                **dict(zip(results.ACCURACY, outcome.summary(), strict=True)),
                "protonet": versus,
                "kept": outcome.kept if head.module.drawn_as is Figure.PATCHES else None,
                "backbone": settings.backbone.name,
                "features": features,
                "head": {"name": settings.head.name, **settings.head.options},
                "parameters": sum(leaf.size for leaf in jax.tree.leaves(parameters)),
                "flops": episode_flops(encoder, head, task, split.images.shape[1]),
                "seed": plan.seed,
                "training_seed": settings.seed,
                "images_per_class": plan.images_per_class,
                "labeled_fraction": plan.labeled_fraction,
                "corruption": plan.corruption,
                "fingerprint": dataset.fingerprint,
                "precision": jnp.dtype(encoder.module.dtype).name,
                "device": devices.describe(),
            }
        )
    return rows, own


def episode_flops(encoder: Bound, head: Bound, task: Task, image_size: int) -> int | None:
    """XLA's count for one inductive episode from its pixels, with nothing cached.

    A multiply-add is two. A loop's body counts once. None where the backend gives no count.
    """
    if task.varies or isinstance(head.module, Learner):  # whose work is nearly all in loops
        return None
    plain = encoder.module
    if plain.dtype != jnp.float32:  # XLA would count each rounding as an operation
        plain = plain.clone(backbone=plain.backbone.clone(dtype=jnp.float32))

    def episode(encoder_variables: Any, head_variables: Any, images: jax.Array) -> jax.Array:
        support, query, unlabeled = task.unpack(plain.apply(encoder_variables, images))
        bound = head.module.bind(head_variables)
        return heads.score(bound, Support.full(support), query, unlabeled).logits

    images = plain.input_like(task.images, image_size)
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
