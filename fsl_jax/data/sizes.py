"""Whether a split has the classes and images for a task."""

import numpy as np

from fsl_jax.data.sampling import Task
from fsl_jax.data.table import Split, class_index
from fsl_jax.errors import UserError, some
from fsl_jax.options import MANY


class TooSmall(UserError):
    """A split that cannot give the episodes. With the options in `cure`, if any, it can."""

    def __init__(self, cause: str, advice: str, cure: dict[str, int]) -> None:
        flags = " ".join(f"--config.{name}={value}" for name, value in cure.items())
        super().__init__(f"{cause} {advice}{f', or set {flags}' if cure else ''}.")
        self.cause, self.advice, self.cure = cause, advice, cure


def check_split(
    split: Split, task: Task, section: str, labeled_fraction: float = 1.0, per_class: int = 0
) -> None:
    """Raise `TooSmall` if the split cannot give the task, with `per_class` images of each in use.

    `section` names the options that set the task, for the cure.
    """
    classes = task.ways + task.distractors
    if len(split.classes) < classes:
        ways = len(split.classes) - task.distractors
        raise TooSmall(
            f"The {split.name} split has {len(split.classes)} classes, "
            f"and its episodes need {classes}.",
            "Add classes",
            {f"{section}.ways": ways} if ways >= 2 else {},
        )
    index = class_index(np.minimum(split.counts, per_class or MANY), labeled_fraction)
    kind = "labelled images" if labeled_fraction < 1 else "images"
    advice = "Add images"
    if per_class and split.counts.min() > per_class:
        advice = f"Only {per_class} of each class are in use: raise images_per_class"
    if short := _short_classes(split, index.labeled, task.labeled_needed):
        have = int(index.labeled.min())
        per_query = task.ways if task.dirichlet else 1
        shots = task.shots if have >= task.shots + per_query else 1
        queries = max(have - shots, 0) // per_query
        raise TooSmall(
            f"Episodes of {task.shots} shots and {task.queries} queries need "
            f"{task.labeled_needed} {kind} per class. In the {split.name} split these have fewer: "
            f"{short}.",
            advice,
            {f"{section}.shots": shots, f"{section}.queries": queries} if queries else {},
        )
    spare = index.counts - index.labeled
    if short := _short_classes(split, spare, task.unlabeled):
        raise TooSmall(
            f"Episodes need {task.unlabeled} unlabelled images per class. In the {split.name} "
            f"split these have fewer: {short}.",
            advice,
            {f"{section}.unlabeled": int(spare.min())},
        )


def _short_classes(split: Split, counts: np.ndarray, needed: int) -> str:
    pairs = zip(split.classes, counts, strict=True)
    return some(f"{name} ({count})" for name, count in pairs if count < needed)
