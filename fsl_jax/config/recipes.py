"""The recipes that all methods share. A file in configs/ adds its method's own."""

from collections.abc import Collection
from typing import Any

from ml_collections import ConfigDict

from fsl_jax import heads
from fsl_jax.backbones import pretrained
from fsl_jax.config.defaults import defaults, part
from fsl_jax.config.settings import Settings
from fsl_jax.data.settings import DATASETS, FEATURES, Preset
from fsl_jax.errors import UserError, check_choice
from fsl_jax.heads.variables import variable_shapes
from fsl_jax.learners.base import Learner

__all__ = ["RECIPES", "caveat", "follow_head", "is_demo", "part", "recipe", "train_longer"]

FROM_SCRATCH = ("small", "strong", "fast")  # our own recipes, which pre-train a backbone
PRETRAINED_CELLS, PRETRAINED_WIDTH = 64, 384  # DINOv2-small's map of 112 pixels


def recipe(head: str, spec: str = "") -> ConfigDict:
    """The config of a head under one of the shared recipes, for a config file to adjust.

    Args:
        head: A head's name, or `module:Class` for your own.
        spec: `<dataset>[,<recipe>]`, as typed after the config file's name.

    Example:
        def get_config(spec=""):
            return recipe("my_file:MyHead", spec)
    """
    dataset, name, *rest = [*(word.strip() for word in spec.split(",")), ""]
    if any(rest):
        raise UserError(f"{spec!r} has too many parts: write <dataset> or <dataset>,<recipe>.")
    dataset = dataset or "glyphs"
    check_choice("dataset", dataset, DATASETS)
    preset = DATASETS[dataset]
    name = name or (FEATURES if dataset == FEATURES else "paper" if preset.benchmark else "small")
    check_choice("recipe", name, RECIPES)
    if (name == FEATURES) != (dataset == FEATURES):
        raise UserError(f"The dataset and the recipe `{FEATURES}` go together, unlike {spec!r}.")

    config = defaults(head)
    config.recipe = name
    config.data.update(name=dataset, image_size=preset.image_size)
    config.features.flip_patches = preset.flip
    config.pretrain.augment.flip = config.train.augment.flip = preset.flip
    config.validation.prefer_last = not name.startswith("paper")
    config.train.cache_features = not name.startswith("paper")
    RECIPES[name](config, preset)
    if issubclass(heads.find(head), Learner) and not (
        config.pretrain.steps or config.backbone.frozen
    ):
        _pretrain_conv(config)  # which gives BatchNorm the statistics that a learner keeps
    return config


def is_demo(config: ConfigDict) -> bool:
    return bool(config.data.name == "glyphs" and config.recipe == "small")


def train_longer(config: ConfigDict, steps: int) -> None:
    """At least so many episodic steps, where there are any. The demonstration stays short."""
    if config.train.steps and not is_demo(config):
        config.train.steps = max(config.train.steps, steps)


def caveat(settings: Settings) -> str:
    """How a `paper` recipe is not its method's own for this dataset. Empty if it is."""
    head, dataset = settings.head.name, settings.data.name
    if not settings.recipe.startswith("paper"):
        return ""
    if (in_paper := heads.find(head).paper_recipes.get(settings.recipe)) is None:
        return f"This recipe is from another method's paper, and does not reproduce {head}'s own."
    if dataset not in in_paper:
        return f"The paper has no such run on {dataset}, so this is its recipe for miniImageNet."
    return ""


def follow_head(config: ConfigDict, files_head: str, overrides: Collection[str]) -> None:
    """With no backbone to train, decide again what depends on the head, whose options are final.

    What the config file or the `overrides` chose stays.
    """
    if config.head.name != files_head and config.recipe != FEATURES:
        for name, value in _pretrained_features(config.features.kind).items():
            if f"features.{name}" not in overrides:
                config.features[name] = value
    as_in_recipe = config.train.steps == _frozen_steps(config, heads.build(files_head))
    if as_in_recipe and "train.steps" not in overrides:
        config.train.steps = _frozen_steps(config, heads.build(**config.head.to_dict()))


def _pretrained_features(kind: str) -> dict[str, Any]:
    """Heads that compare all pairs of positions get a smaller image."""
    if kind == "vector":
        return {"size": pretrained.SIZE}
    return {"kind": "map", "size": pretrained.SIZE // 2}


def _frozen_steps(config: ConfigDict, head: heads.Head) -> int:
    """Only a head that has parameters trains."""
    shape = (1 if head.feature_kinds[0] == "vector" else PRETRAINED_CELLS, PRETRAINED_WIDTH)
    steps = 2000 if config.recipe == FEATURES else 300
    return steps if head.trainable and "params" in variable_shapes(head, shape) else 0


def _short_episodic_stage(config: ConfigDict, steps: int, rate: float, validations: int) -> None:
    """AdamW on top of a pre-training, with the backbone at a tenth of the head's rate."""
    config.train.update(steps=steps, learning_rate=rate, validations=validations)
    config.train.update(optimizer="adamw", backbone_rate=0.1, weight_decay=0.0, warmup=0.05)


def _keep_pixels(config: ConfigDict, preset: Preset) -> None:
    """The authors cut patches from the files. A test's are half a side wide, and become 84."""
    if preset.image_size == 84:
        config.data.max_image_size = 2 * 84


def _paper(config: ConfigDict, preset: Preset) -> None:
    """SSFormers' ResNet-12 recipe, which methods without a published one here take too."""
    config.backbone.name = "resnet12"
    config.features.update(size=84, grids=(4, 2))
    _keep_pixels(config, preset)
    config.pretrain.update(
        steps=350 * (preset.training_images // 128),
        schedule="steps",
        milestones=tuple(epoch / 350 for epoch in (100, 200, 250, 300)),
        factors=(0.1, 0.01, 0.001, 0.0001),
        drop_rate=0.1,
        validations=70,
    )
    config.pretrain.augment.update(min_area=0.08, jitter=0.4)
    config.train.update(
        steps=40 * 200,
        queries=0,
        learning_rate=5e-4,
        schedule="steps",
        milestones=(0.25, 0.5, 0.75),
        factors=(0.5, 0.25, 0.125),
        validations=40,
    )
    config.eval.shots = ()


def _paper_conv(config: ConfigDict, preset: Preset) -> None:
    """SSFormers' Conv-64F recipe: episodes only, from scratch."""
    config.features.size = 84
    _keep_pixels(config, preset)
    config.train.update(
        steps=30 * 20_000 // 4,
        episodes_per_step=4,
        queries=8,
        optimizer="adam",
        learning_rate=1e-3,
        weight_decay=0.0,
        schedule="steps",
        milestones=(1 / 3, 2 / 3),
        factors=(0.1, 0.01),
        validations=30,
    )
    config.eval.shots = ()


def _paper_semi(config: ConfigDict, preset: Preset) -> None:
    """SSFormers' section 5.4."""
    _paper_conv(config, preset)
    config.data.labeled_fraction = 0.4
    config.train.update(steps=300_000 // 2, episodes_per_step=2, unlabeled=5)
    config.eval.unlabeled = 20


def _pretrain_conv(config: ConfigDict) -> None:
    config.pretrain.update(
        steps=12_000,
        optimizer="muon",
        learning_rate=0.01,
        weight_decay=0.05,
        warmup=0.03,
        label_smoothing=0.1,
    )
    config.pretrain.augment.min_area = 0.25


def _small(config: ConfigDict, preset: Preset) -> None:
    """Conv-64F at 32 pixels, for a CPU."""
    config.backbone.pools = 3
    config.features.mirror = preset.flip
    _pretrain_conv(config)
    _short_episodic_stage(config, 400, 1e-3, 3)
    config.validation.images_per_class = 150
    if is_demo(config):
        config.backbone.update(widths=(32, 64, 64, 64), pools=2)
        config.features.size = 16
        config.pretrain.update(steps=700, validations=2)
        config.pretrain.augment.min_area = 0.5
        config.train.update(steps=60, queries=4, validations=1)
        config.validation.update(episodes=200, images_per_class=20)
        config.eval.episodes = 1000


def _strong(config: ConfigDict, preset: Preset) -> None:
    """ResNet-10 at 32 pixels, for a few hours on a CPU."""
    config.backbone.update(name="resnet10", pools=3)
    config.features.grids = (2, 1)  # finer grids give patches far smaller than any training crop
    config.features.mirror = preset.flip
    config.pretrain.update(
        steps=20_000,
        batch=256,
        optimizer="muon",
        learning_rate=0.004,
        backbone_rate=2.5,
        weight_decay=0.15,
        schedule="linear",
        warmup=0.03,
        dense=True,
        global_weight=0.0,
        joint_weight=1.0,
    )
    config.pretrain.augment.update(min_area=0.3, jitter=0.3)
    _short_episodic_stage(config, 400, 1e-3, 2)
    config.checkpoint_every = 250
    config.validation.images_per_class = 150


def _fast(config: ConfigDict, preset: Preset) -> None:
    """`strong` for one accelerator: wider, on twice the batch, and at the images' own size."""
    _strong(config, preset)
    config.backbone.update(widths=(128, 256, 512, 1024), pools=3 if preset.image_size < 64 else 4)
    config.features.size = max(preset.image_size, config.features.size)
    config.pretrain.batch = 512
    config.checkpoint_every = 5000
    config.validation.images_per_class = 300


def _pretrained(config: ConfigDict, preset: Preset) -> None:
    """A frozen DINOv2, under which only a head with parameters trains."""
    config.backbone.update(name=pretrained.DEFAULT, frozen=True)
    config.features.update(_pretrained_features(config.features.kind))
    if preset.image_size > 32:  # the files may hold more pixels than the benchmarks use
        config.data.image_size = pretrained.SIZE
    _short_episodic_stage(config, _frozen_steps(config, heads.build(config.head.name)), 1e-4, 3)
    config.validation.update(episodes=500, images_per_class=50)
    config.eval.update(episodes=2000, images_per_class=100)


def _features(config: ConfigDict, preset: Preset) -> None:
    """Features from elsewhere, on which only a head with parameters trains."""
    config.backbone.update(name="identity", frozen=True)
    config.data.test_all = True
    _short_episodic_stage(config, _frozen_steps(config, heads.build(config.head.name)), 1e-3, 5)


RECIPES = {
    "paper": _paper,
    "paper_conv": _paper_conv,
    "paper_semi": _paper_semi,
    "small": _small,
    "strong": _strong,
    "fast": _fast,
    "pretrained": _pretrained,
    FEATURES: _features,
}
