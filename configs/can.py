"""Cross Attention Network (Hou et al., 2019). `--config.eval.self_training` makes it CAN+T."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("can", spec)
    config.train.update(metric_weight=0.5, global_weight=1.0)
    if config.recipe != "paper":
        config.train.episodes_per_step = 4
        return config

    config.backbone.name = "resnet12_strided"
    config.pretrain.steps = 0
    config.train.update(
        steps=80 * 1200 // 8,
        episodes_per_step=8,
        queries=6,
        learning_rate=0.1,
        milestones=(60 / 80, 70 / 80),
        factors=(0.06, 0.012),
    )
    if config.data.name == "tiered_imagenet":
        config.train.update(
            steps=80 * 13_980 // 8, milestones=(0.25, 0.5, 0.75), factors=(0.1, 0.01, 0.001)
        )
    config.train.augment.update(shift=8 / 84, erase=0.5)
    config.eval.episodes = 2000
    return config
