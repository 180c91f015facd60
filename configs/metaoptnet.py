"""MetaOptNet-SVM (Lee et al., 2019)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe, train_longer


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("metaoptnet", spec)
    if not config.recipe.startswith("paper"):
        config.head.scale = 3.0
        config.train.update(shots=5, queries=5, backbone_rate=0.3)
        train_longer(config, 800)
    return config
