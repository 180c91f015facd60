"""RENet (Kang et al., 2021)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("renet", spec)
    if config.recipe.startswith("paper"):
        config.train.update(metric_weight=0.25, global_weight=1.0)
    return config
