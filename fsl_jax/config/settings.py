"""Every option, with its default and its range. docs/configuration.md explains them.

A `ConfigDict` is what users edit and what a run stores. `checks.settings` turns it into these
frozen dataclasses, from which the modules, training and evaluation are built.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from fsl_jax.backbones.torch_files import SAVERS
from fsl_jax.data.augment import CORRUPTIONS, Augment
from fsl_jax.data.sampling import Task
from fsl_jax.data.settings import DataSettings
from fsl_jax.data.table import SPLITS
from fsl_jax.options import option
from fsl_jax.types import FEATURE_KINDS

STAGES = ("pretrain", "train")
DISTILL = "distill"
MOST_IN_EPISODE, MOST_EPISODES = 10_000, 10**8


class Part(NamedTuple):
    """A head, loss term or augmentation: its name, and the values of its fields."""

    name: str
    options: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class BackboneSettings:
    name: str = "conv4"
    widths: tuple[int, ...] = option((), 1, 65_536)
    pools: int = option(4, 0, 4)
    remat: bool = False
    frozen: bool = False
    from_run: str = ""
    saved_by: str = option("", choices=("", *SAVERS))
    mean: tuple[float, ...] = option((), -10, 10)
    std: tuple[float, ...] = option((), 1e-3, 10)
    crop: float = option(1.0, 0.1, 1)
    architecture: str = ""
    given_shape: tuple[int, ...] = option((), 1)
    own: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # a user's module's fields


@dataclasses.dataclass(frozen=True)
class FeatureSettings:
    kind: str = option("vector", choices=FEATURE_KINDS)
    size: int = option(32, 8, 1024)
    grids: tuple[int, ...] = option((3, 2), 1, 16)
    patch_ratio: float = option(2.0, 1, 16)
    flip_patches: bool = True
    mirror: bool = False


@dataclasses.dataclass(frozen=True)
class ClassifierSettings:
    cosine_scale: float = option(0.0)


@dataclasses.dataclass(frozen=True)
class StageSettings:
    steps: int = option(0)
    accumulate: int = option(1, 1, 256)
    optimizer: str = option("sgd", choices=("sgd", "adam", "adamw", "muon"))
    learning_rate: float = option(0.1)
    backbone_rate: float = option(1.0)
    weight_decay: float = option(5e-4)
    schedule: str = option("cosine", choices=("cosine", "linear", "steps"))
    warmup: float = option(0.0, most=0.9)
    milestones: tuple[float, ...] = option((), most=1)
    factors: tuple[float, ...] = option(())
    average: float = option(0.0, most=0.99999)
    drop_rate: float = option(0.0, most=0.9)
    label_smoothing: float = option(0.0, most=0.9)
    validations: int = option(5)
    augment: Augment = dataclasses.field(default_factory=Augment)
    augmentations: Mapping[str, Part] = dataclasses.field(default_factory=dict)  # the user's
    terms: Mapping[str, Part] = dataclasses.field(default_factory=dict)  # the user's


@dataclasses.dataclass(frozen=True)
class PretrainSettings(StageSettings):
    batch: int = option(128, 2, 10**6)
    dense: bool = False
    global_weight: float = option(1.0)
    rotation_weight: float = option(0.0)
    joint_weight: float = option(0.0)
    generations: int = option(0, most=20)
    distill_weight: float = option(0.5, most=1)
    distill_temperature: float = option(4.0, least=0.01)


@dataclasses.dataclass(frozen=True)
class TrainSettings(StageSettings):
    ways: int = option(5, 2, MOST_IN_EPISODE)
    shots: int = option(1, 1, MOST_IN_EPISODE)
    queries: int = option(6, 1, MOST_IN_EPISODE)
    unlabeled: int = option(0)
    distractors: int = option(0)
    episodes_per_step: int = option(1, 1, MOST_EPISODES)
    metric_weight: float = option(1.0)
    global_weight: float = option(0.0)
    cache_features: bool = False

    @property
    def task(self) -> Task:
        return Task(self.ways, self.shots, self.queries, self.unlabeled, self.distractors)


@dataclasses.dataclass(frozen=True)
class ValidationSettings:
    episodes: int = option(1000, 1, MOST_EPISODES)
    images_per_class: int = option(0)
    prefer_last: bool = False


@dataclasses.dataclass(frozen=True)
class EvalSettings:
    ways: int | tuple[int, ...] = option(5, 2, MOST_IN_EPISODE)
    shots: tuple[int, ...] = option((1, 5), 1, MOST_IN_EPISODE)
    queries: int = option(15, 1, MOST_IN_EPISODE)
    unlabeled: int = option(0)
    distractors: int = option(0)
    episodes: int = option(10_000, 1, MOST_EPISODES)
    split: str = option("test", choices=SPLITS)
    images_per_class: int = option(0)
    seed: int = option(0)
    dirichlet: float = option(0.0)
    varying: bool = False
    self_training: bool = False
    corruption: str = option("", choices=("", *CORRUPTIONS))

    @property
    def tasks(self) -> tuple[Task, ...]:
        """Those of fixed ways and shots."""
        others = self.queries, self.unlabeled, self.distractors, self.dirichlet
        all_ways = self.ways if isinstance(self.ways, tuple) else (self.ways,)
        return tuple(Task(ways, shots, *others) for ways in all_ways for shots in self.shots)


@dataclasses.dataclass(frozen=True)
class RunSettings:
    """The options that are in no section."""

    method: str = ""
    recipe: str = ""
    seed: int = option(0)
    precision: str = option("auto", choices=("auto", "float32", "bfloat16"))
    checkpoint_every: int = option(1000, least=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(RunSettings):
    data: DataSettings
    backbone: BackboneSettings
    features: FeatureSettings
    head: Part
    classifier: ClassifierSettings
    pretrain: PretrainSettings
    train: TrainSettings
    validation: ValidationSettings
    eval: EvalSettings


SECTIONS: dict[str, Any] = {  # by name, but for `head`, whose options are its own
    field.name: field.type
    for field in dataclasses.fields(Settings)
    if dataclasses.is_dataclass(field.type)
}


def stages(settings: Any) -> list[str]:
    """The stages that have steps. A run with none stores its initial weights under `train`."""
    generations = [f"{DISTILL}{n + 1}" for n in range(settings.pretrain.generations)]
    # A backbone that is given is the first teacher.
    first = [] if generations and settings.backbone.from_run else ["pretrain"]
    names = *first, *generations, "train"
    return [name for name in names if getattr(settings, section_of(name)).steps] or ["train"]


def section_of(stage: str) -> str:
    """Where a stage's options stand. Each generation of distillation is a pre-training anew."""
    return "pretrain" if stage.startswith(DISTILL) else stage
