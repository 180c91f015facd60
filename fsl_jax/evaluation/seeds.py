"""Which runs are one experiment under several training seeds."""

from collections.abc import Mapping
from typing import Any

from fsl_jax.config.loading import flatten
from fsl_jax.data.cache import digest
from fsl_jax.workdir.directory import FREE_OPTIONS


def experiment_of(description: Mapping[str, Any]) -> str:
    """Of all that made a run's weights, but for its seed and those of the runs before it."""
    options = flatten(description["config"])
    if "origin_experiment" in description:
        options["backbone.from_run"] = description["origin_experiment"]
    own = sorted((k, v) for k, v in options.items() if k not in ("seed", *FREE_OPTIONS))
    return digest([own, description["fingerprint"], sorted(description.get("sources", {}).items())])
