"""What both sides are given."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from fsl_jax.config import loading
from fsl_jax.data.sampling import Task
from fsl_jax.data.table import Split

CLASSES, PER_CLASS, EPISODES = 20, 600, 10_000
TOKEN_SHAPES = {  # [P, C] of the papers' ResNet-12s at 84 pixels
    "pyramid": (20, 640),
    "map": (36, 512),
    "vector": (1, 640),
}


@dataclasses.dataclass(frozen=True)
class Workload:
    method: str
    shots: int
    accelerator: bool
    budget: float  # seconds of repeats, for each side
    ways: int = 5
    head_options: tuple[tuple[str, Any], ...] = ()

    def __str__(self) -> str:
        return f"{self.method} {self.ways}-way {self.shots}-shot"

    @property
    def task(self) -> Task:
        return Task(self.ways, self.shots, 15)

    def config(self, full_size: bool = False) -> ConfigDict:
        """The paper's recipe. On a CPU its model shrinks to Conv-64F at 32 pixels."""
        overrides: dict[str, Any] = {"train.shots": self.shots}
        overrides |= {f"head.{name}": value for name, value in self.head_options}
        if not (self.accelerator or full_size):
            overrides |= {
                "data.image_size": 32,
                "features.size": 32,
                "features.grids": (3, 2),
                "backbone.name": "conv4",
                "backbone.pools": 4 if self.method == "ssformers" else 3,
                "backbone.remat": False,
            }
            if self.method == "ssformers":
                overrides["head.key_width"] = 64
        return loading.load(f"configs/{self.method}.py:mini_imagenet", overrides)

    def split(self) -> Split:
        """Noise: the time does not depend on what the images show."""
        size = self.config().data.image_size
        shape = (CLASSES * PER_CLASS, size, size, 3)
        images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        return Split("test", images, tuple(map(str, range(CLASSES))), np.full(CLASSES, PER_CLASS))

    @property
    def token_shape(self) -> tuple[int, int]:
        return TOKEN_SHAPES[self.config(full_size=True).features.kind]

    def features(self, count: int = CLASSES * PER_CLASS) -> np.ndarray:
        return np.random.default_rng(0).random((count, *self.token_shape), np.float32)


class Expected(NamedTuple):
    """What fsl_jax computes for one episode in float32, for a peer to load and to match."""

    weights: dict[str, Any]
    images: np.ndarray | None  # a few, from which the first tokens came
    tokens: np.ndarray  # [images, P, C], in the order of `Task.unpack`
    logits: np.ndarray


def episode_rows(task: Task, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The peers' sampler: an episode's rows in the order of `Task.unpack`, and its classes."""
    classes = rng.choice(CLASSES, task.ways, replace=False)
    count = task.shots + task.queries
    rows = np.stack([c * PER_CLASS + rng.choice(PER_CLASS, count, replace=False) for c in classes])
    return np.concatenate([rows[:, : task.shots].ravel(), rows[:, task.shots :].ravel()]), classes
