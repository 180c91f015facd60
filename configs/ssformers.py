"""SSFormers (Chen et al., 2021)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import is_demo, recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("ssformers", spec)
    if config.backbone.name == "resnet12":
        config.head.key_width = 160
    if config.recipe in ("paper", "paper_semi"):
        config.head.mask_rule = "best_claim"
    if config.recipe.startswith("paper"):
        config.train.augment.flip = False  # each patch is flipped on its own
    else:
        config.head.near_identity = True
    if config.recipe == "small" and not is_demo(config):
        # One model serves 1 and 5 shots. So small a backbone gains from training on the patches.
        config.train.update(steps=800, shots=3, queries=3, backbone_rate=0.5)
        config.features.grids = (2, 1)  # a finer grid cuts patches of too few pixels
    if config.recipe in ("strong", "fast"):
        # Faster rates cost accuracy at 5 shots, and training the backbone too costs it at both.
        config.head.key_width = 256
        config.train.update(steps=300, shots=3, queries=4, learning_rate=3e-5, backbone_rate=0.0)
    return config
