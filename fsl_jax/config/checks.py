"""Refuse, before any work starts, options and data that cannot give a run."""

import fnmatch
import math

import numpy as np
from ml_collections import ConfigDict

from fsl_jax import features, optimizers
from fsl_jax.config.loading import flatten
from fsl_jax.config.recipes import DATASETS
from fsl_jax.data.augment import CORRUPTIONS
from fsl_jax.data.sampling import Task
from fsl_jax.data.table import SPLITS, Split, class_index
from fsl_jax.errors import UserError, check_choice, some

MANY = 2**31 - 1
RANGES = {  # the first pattern that matches an option applies; both ends are allowed
    "*.ways": (2, 10_000),
    "*.shots": (1, 10_000),
    "*.queries": (1, 10_000),
    "*episodes*": (1, 10**8),
    "*.batch": (2, 10**6),
    "head.step_size": (0, 1),
    "*size": (8, 1024),
    "*.grids": (1, 16),
    "*width*": (1, 65_536),
    "*.pools": (0, 4),
    "checkpoint_every": (1, MANY),
    "head.reduction": (1, MANY),
    "head.penalty": (1e-4, MANY),
    "head.*steps": (1, 100_000),
    "head.neighbours": (1, 100),
    "head.sharpness": (0, 50),  # beyond it, Sinkhorn's kernel leaves float32's range
    "head.power": (0.01, 1),
    "head.temperature": (1e-6, MANY),
    "*.labeled_fraction": (0.001, 1),
    "*.min_area": (0.001, 1),
    "*.augment.*": (0, 1),
    "*.milestones": (0, 1),
    "*.warmup": (0, 0.9),
    "*.average": (0, 0.99999),
    "*drop*": (0, 0.9),
    "*.label_smoothing": (0, 0.9),
    "*": (0, MANY),
}
WHOLE = ("eval.shots", "features.grids", "backbone.widths")
CHOICES = {
    "precision": ("auto", "float32", "bfloat16"),
    "data.name": tuple(DATASETS),
    "features.kind": features.KINDS,
    "eval.split": SPLITS,
    "pretrain.optimizer": optimizers.OPTIMIZERS,
    "train.optimizer": optimizers.OPTIMIZERS,
    "pretrain.schedule": optimizers.SCHEDULES,
    "train.schedule": optimizers.SCHEDULES,
}


class TooSmall(UserError):
    """A split that cannot give the episodes. With the options in `cure`, if any, it can."""

    def __init__(self, cause: str, advice: str, cure: dict[str, int]) -> None:
        flags = " ".join(f"--config.{name}={value}" for name, value in cure.items())
        super().__init__(f"{cause} {advice}{f', or set {flags}' if cure else ''}.")
        self.cause, self.advice, self.cure = cause, advice, cure


def check_options(config: ConfigDict) -> None:
    own_head = ":" in config.head.name  # whose options may have any range
    for name, value in flatten(config).items():
        if name in CHOICES:
            check_choice(name, value, CHOICES[name])
        if isinstance(value, str | bool) or (own_head and name.startswith("head.")):
            continue
        least, most = next(r for pattern, r in RANGES.items() if fnmatch.fnmatch(name, pattern))
        for number in value if isinstance(value, tuple) else (value,):
            if not (math.isfinite(number) and least <= number <= most):
                raise UserError(f"{name} must be from {least:,} to {most:,}, not {number}.")
            if name in WHOLE and not isinstance(number, int):
                raise UserError(f"{name} takes whole numbers, not {number}.")
    if config.eval.corruption:
        check_choice("eval.corruption", config.eval.corruption, CORRUPTIONS)
    if not config.features.grids:
        raise UserError("features.grids is empty. Give at least one grid, as in 3,2.")
    for name in ("pretrain", "train"):
        if len(config[name].milestones) != len(config[name].factors):
            raise UserError(f"{name}.milestones and {name}.factors must be equally long.")
    for name in ("train", "eval"):
        if config[name].unlabeled and config.data.labeled_fraction == 1:
            raise UserError(
                f"{name}.unlabeled needs images without labels: "
                "set --config.data.labeled_fraction=0.4, as the paper does."
            )
        if config[name].distractors and not config[name].unlabeled:
            raise UserError(f"{name}.distractors are unlabelled images: set {name}.unlabeled too.")


def check_split(
    split: Split, task: Task, section: str, labeled_fraction: float = 1.0, per_class: int = 0
) -> None:
    """`section` names the options that set the task, and `per_class` caps the images in use."""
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
