"""Which runs are one experiment under several training seeds."""

import json
from typing import Any

from fsl_jax.config.loading import flatten
from fsl_jax.errors import UserError
from fsl_jax.workdir import Workdir
from fsl_jax.workdir.directory import FREE_OPTIONS

MOST_ANCESTORS = 20


def experiment_of(workdir: Workdir) -> str:
    """All that made a run's weights, but for its seed and those of the runs that it started from."""
    lineage: list[Any] = []
    for _ in range(MOST_ANCESTORS):
        try:
            about = workdir.read_description()
        except UserError:  # a PyTorch file, or a run that has gone
            return json.dumps([*lineage, str(workdir)], sort_keys=True)
        options = flatten(about["config"])
        source = options.pop("backbone.from_run", "")
        own = {
            name: value for name, value in options.items() if name not in ("seed", *FREE_OPTIONS)
        }
        lineage.append([own, about["fingerprint"], about.get("sources", {})])
        if not source:
            break
        workdir = Workdir(source)
    return json.dumps(lineage, sort_keys=True)


def seed_of(workdir: Workdir) -> int:
    return int(workdir.read_description()["config"].get("seed", 0))
