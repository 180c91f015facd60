"""Relation Network (Sung et al., 2018)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import is_demo, recipe, train_longer


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("relation", spec)
    if config.recipe == "paper":
        # The head starts from nothing, and needs its own paper's Adam.
        config.train.update(optimizer="adam", learning_rate=1e-3, backbone_rate=0.01)
    elif not config.recipe.startswith("paper"):
        config.head.squared_error = False
        config.train.update(shots=3, queries=5, learning_rate=3e-3)
        train_longer(config, 1500)
    if is_demo(config):
        config.train.update(steps=400, shots=1, queries=4, learning_rate=0.01, backbone_rate=0.01)
    return config
