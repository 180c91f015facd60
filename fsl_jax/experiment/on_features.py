"""Test a head on an array of features, with no run and no files."""

from typing import Any

import numpy as np

from fsl_jax import heads
from fsl_jax.config import loading, recipes
from fsl_jax.data import features as tables
from fsl_jax.data.settings import FEATURES, DataSettings
from fsl_jax.errors import UserError
from fsl_jax.evaluation import assessment, results
from fsl_jax.evaluation.episodes import Protocol
from fsl_jax.experiment import notices
from fsl_jax.model.network import Network
from fsl_jax.runtime import caches


@caches.compilation_cache()
def evaluate_features(
    features: Any,
    labels: Any,
    head: str = "protonet",
    ways: int = 5,
    shots: int = 1,
    queries: int = 15,
    episodes: int = 2000,
    seed: int = 0,
    options: dict[str, Any] | None = None,
) -> results.Row:
    """The few-shot accuracy of features from anywhere, on episodes drawn from all their classes.

    Args:
        features: [images, channels] or [images, positions, channels].
        labels: A class for each image, as a number or as text.
        head: Any head that needs no training, in the form that docs/heads.md gives for that.
        ways: Classes in an episode.
        shots: Examples of each.
        queries: Queries of each.
        episodes: How many to draw.
        seed: Which.
        options: Others under `head` and `eval`, as in `{"head.metric": "euclidean"}`.

    Returns:
        A row as in results.json, with `accuracy` and `ci95` in percent.

    Example:
        row = evaluate_features(features, labels, head="ridge", shots=5)
    """
    dataset = tables.table(DataSettings(FEATURES), True, features, labels)
    config, shape = recipes.recipe("protonet", FEATURES), dataset.splits["test"].images.shape[1:]
    config.backbone.given_shape = shape
    loading.override(config, {"head.name": head})
    config.head.update(heads.find(head).untrained_options(shape[1]))
    task = {"ways": ways, "shots": shots, "queries": queries, "episodes": episodes, "seed": seed}
    overrides = {f"eval.{name}": np.asarray(value).tolist() for name, value in task.items()} | (
        options or {}
    )
    network = Network(config, {"encoder": {}, "head": {}}).changed(overrides, also=("eval.",))
    if len((plan := Protocol.for_test(network.settings)).tasks) > 1:
        raise UserError("evaluate_features gives one row. Call it for each of the ways and shots.")
    plan.check(dataset.splits["test"])
    notes = list(dataset.notes)
    if isinstance(network.model.head, heads.CentredHead):
        notes.append(notices.CENTRED_ON_TEST)
    return assessment.measure(network, dataset, assessment.Validity(notes, True, ""))[0][0]
