"""Whether a dataset is large enough for every episode of a run."""

from ml_collections import ConfigDict

from fsl_jax.config import checks, loading
from fsl_jax.config.settings import Settings
from fsl_jax.data.sizes import TooSmall, check_split
from fsl_jax.data.table import Dataset
from fsl_jax.evaluation.episodes import Protocol


def check_sizes(config: ConfigDict, dataset: Dataset) -> None:
    """Refuse splits that are too small for the run, with options under which all of them fit."""
    trial, faults = config.copy_and_resolve_references(), list[TooSmall]()
    while not faults or faults[-1].cure:  # each cure makes an episode smaller
        try:
            _check_each_split(checks.settings(trial), dataset)
            break
        except TooSmall as fault:
            faults.append(fault)
            loading.override(trial, fault.cure)
    if faults:
        cure = {name: value for fault in faults for name, value in fault.cure.items()}
        advice = ". ".join(dict.fromkeys(fault.advice for fault in faults))
        raise TooSmall(
            "\n".join(fault.cause for fault in faults),
            advice.replace(". Add ", " and "),
            cure if faults[-1].cure else {},
        )


def _check_each_split(settings: Settings, dataset: Dataset) -> None:
    Protocol.for_test(settings).check(dataset.splits[settings.eval.split])
    if any(stage.steps and stage.validations for stage in (settings.pretrain, settings.train)):
        Protocol.for_validation(settings).check(dataset.splits["val"])
    if settings.train.steps:
        fraction = settings.data.labeled_fraction
        check_split(dataset.splits["train"], settings.train.task, "train", fraction)
