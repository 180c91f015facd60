"""What both sides are given."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from fsl_jax.config import loading
from fsl_jax.data.sampling import Task
from fsl_jax.data.table import Split

CLASSES = 20
OWN_SHARE = 0.3
TOKEN_SHAPES = {  # [P, C] of the papers' ResNet-12s at 84 pixels
    "pyramid": (20, 640),
    "map": (36, 512),
    "vector": (1, 640),
}


@dataclasses.dataclass(frozen=True)
class Machine:
    """Where the benchmark runs, and for how long."""

    accelerator: bool
    bfloat16: bool  # whether the device multiplies it faster than float32
    budget: float  # seconds of repeats, for each side
    tiny: bool  # everything as small as it runs, to try the benchmark out

    @property
    def per_class(self) -> int:
        return 26 if self.tiny else 600

    @property
    def episodes(self) -> int:
        return 4 if self.tiny else 10_000


@dataclasses.dataclass(frozen=True)
class Workload:
    machine: Machine
    method: str
    shots: int = 1
    ways: int = 5
    size: int = 32  # of a whole model's images. An accelerator takes the papers' 84 in place of 32
    pretraining: str = ""  # a backbone's name, if the work is a step of pre-training
    unrelated_patches: bool = False  # SSFormers' mask then keeps nearly all: its slowest case
    head_options: tuple[tuple[str, Any], ...] = ()

    def __str__(self) -> str:
        name = self.pretraining or f"{self.method} {self.ways}-way {self.shots}-shot"
        size = f", {self.size} pixels" * (self.size != 32)
        return name + size + ", unrelated patches" * self.unrelated_patches

    @property
    def task(self) -> Task:
        return Task(self.ways, self.shots, 15)

    def config(self, full_size: bool = False) -> ConfigDict:
        """The paper's recipe. On a CPU its model shrinks to Conv-64F on smaller images."""
        overrides: dict[str, Any] = {"train.ways": self.ways, "train.shots": self.shots}
        overrides |= {f"head.{name}": value for name, value in self.head_options}
        if self.machine.tiny or not (self.machine.accelerator or full_size):
            overrides |= {
                "data.image_size": self.size,
                "features.size": self.size,
                "features.grids": (3, 2),
                "backbone.name": "conv4",
                "backbone.pools": 4 if self.method == "ssformers" else 3,
            }
            if self.method == "ssformers":
                overrides["head.key_width"] = 64
        elif self.size != 32:
            overrides |= {"data.image_size": self.size, "features.size": self.size}
        if self.pretraining:
            overrides |= {"backbone.name": self.pretraining, "pretrain.drop_rate": 0}
            overrides |= {"pretrain.augment.jitter": 0, "pretrain.augment.min_area": 0.25}
        if self.machine.tiny:
            overrides |= {"backbone.widths": (8, 8, 8, 8), "features.grids": (2,)}
            overrides |= {"pretrain.batch": 4, "train.episodes_per_step": 1, "train.queries": 1}
        return loading.load(f"configs/{self.method}.py:mini_imagenet", overrides)

    def split(self) -> Split:
        """Noise: a backbone's time does not depend on what the images show."""
        size, per_class = self.config().data.image_size, self.machine.per_class
        shape = (CLASSES * per_class, size, size, 3)
        images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        return Split("test", images, tuple(map(str, range(CLASSES))), np.full(CLASSES, per_class))

    @property
    def token_shape(self) -> tuple[int, int]:
        positions, channels = TOKEN_SHAPES[self.config(full_size=True).features.kind]
        return positions, 16 if self.machine.tiny else channels

    def features(self, count: int = 0) -> np.ndarray:
        """Tokens [count, P, C]: each the sum of its image's vector and one of its own.

        SSFormers' time depends on how many patches its mask keeps. With `OWN_SHARE`, that is about
        as many as in a trained model.
        """
        count, (positions, channels) = count or CLASSES * self.machine.per_class, self.token_shape
        rng = np.random.default_rng(0)
        tokens = rng.random((count, positions, channels), np.float32)
        if self.unrelated_patches:
            tokens -= 0.5
        else:
            tokens *= OWN_SHARE
            tokens += rng.random((count, 1, channels), np.float32)
        return tokens


class Expected(NamedTuple):
    """What fsl_jax computes for one episode in float32, for a peer to load and to match."""

    weights: dict[str, Any]
    images: np.ndarray | None  # a few, from which the first tokens came
    tokens: np.ndarray  # [images, P, C], in the order of `Task.unpack`
    logits: np.ndarray
    kept: float | None  # the share of the patches that SSFormers' mask keeps


def episode_rows(task: Task, per_class: int, rng: np.random.Generator) -> np.ndarray:
    """The peers' sampler: an episode's rows in the order of `Task.unpack`."""
    classes = rng.choice(CLASSES, task.ways, replace=False)
    count = task.shots + task.queries
    rows = np.stack([c * per_class + rng.choice(per_class, count, replace=False) for c in classes])
    return np.concatenate([rows[:, : task.shots].ravel(), rows[:, task.shots :].ravel()])
