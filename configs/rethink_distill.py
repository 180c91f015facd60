"""Rethink-Distill (Tian et al., 2020): self-distilled features under logistic regression."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe
from fsl_jax.data.settings import DATASETS


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("logistic", spec)
    config.method, config.train.steps = "rethink_distill", 0
    config.pretrain.generations = 1
    if config.recipe.startswith("paper"):
        preset = DATASETS[config.data.name]
        config.features.size = preset.image_size
        config.pretrain.update(
            steps=100 * (preset.training_images // 64),
            batch=64,
            learning_rate=0.05,
            schedule="steps",
            milestones=(0.6, 0.8),
            factors=(0.1, 0.01),
        )
        config.pretrain.augment.update(min_area=1.0, shift=0.1, jitter=0.4)
    return config
