"""Meta-transfer learning (Sun et al., 2019)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("mtl", spec)
    config.train.backbone_rate = 0.0
    if not config.recipe.startswith("paper"):
        config.head.update(steps=20, learning_rate=0.3)
        config.train.update(shots=3, queries=5)
    return config
