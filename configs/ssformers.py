"""SSFormers (Chen et al., 2021)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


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
    return config
