"""Relation Network (Sung et al., 2018)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import is_demo, recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("relation", spec)
    if config.recipe == "paper":
        # The head starts from nothing, and needs its own paper's Adam.
        config.train.update(optimizer="adam", learning_rate=1e-3, backbone_rate=0.01)
    elif not config.recipe.startswith("paper"):
        config.head.squared_error = False
        config.train.update(learning_rate=0.01, backbone_rate=0.01)
    if is_demo(config):
        config.train.steps = 400
    return config
