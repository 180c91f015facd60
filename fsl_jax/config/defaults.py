"""Every option and its default. docs/configuration.md explains them."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from fsl_jax import heads
from fsl_jax.data.augment import Augment


def _stage(**own: Any) -> dict[str, Any]:
    return {
        "steps": 0,
        **own,
        "optimizer": "sgd",
        "learning_rate": 0.1,
        "backbone_rate": 1.0,
        "weight_decay": 5e-4,
        "schedule": "cosine",
        "warmup": 0.0,
        "milestones": (),
        "factors": (),
        "average": 0.0,
        "drop_rate": 0.0,
        "label_smoothing": 0.0,
        "validations": 5,
        "augment": dataclasses.asdict(Augment()),
    }


def defaults(head: str) -> ConfigDict:
    episode = {"ways": 5, "unlabeled": 0, "distractors": 0}
    return ConfigDict(
        {
            "method": head,
            "recipe": "",
            "seed": 0,
            "precision": "auto",
            "checkpoint_every": 1000,
            "data": {
                "name": "glyphs",
                "path": "",
                "image_size": 32,
                "split_seed": 0,
                "resplit": False,
                "skip_unreadable": False,
                "labeled_fraction": 1.0,
                "device_gb": 0.0,
            },
            "backbone": {
                "name": "conv4",
                "widths": (),
                "pools": 4,
                "remat": False,
                "frozen": False,
                "from_run": "",
                "architecture": "",
            },
            "features": {
                "kind": heads.find(head).feature_kinds[0],
                "size": 32,
                "grids": (3, 2),
                "flip_patches": True,
            },
            "head": heads.default_options(head),
            "classifier": {"cosine_scale": 0.0},
            "pretrain": _stage(batch=128, dense=False, rotation_weight=0.0),
            "train": _stage(
                **episode,
                shots=1,
                queries=6,
                episodes_per_step=1,
                metric_weight=1.0,
                global_weight=0.0,
            ),
            "validation": {"episodes": 1000, "images_per_class": 0},
            "eval": {
                **episode,
                "shots": (1, 5),
                "queries": 15,
                "episodes": 10_000,
                "split": "test",
                "images_per_class": 0,
                "seed": 0,
                "dirichlet": 0.0,
                "self_training": False,
                "corruption": "",
            },
        }
    )


def resolve(config: ConfigDict) -> None:
    """Fill in the values that follow others, once the user's overrides are in."""
    if not config.eval.shots:
        config.eval.shots = (config.train.shots,)
    if not config.train.queries:
        config.train.queries = 6 if config.train.shots == 1 else 4
