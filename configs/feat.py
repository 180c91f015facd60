"""FEAT (Ye et al., 2020)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import is_demo, recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("feat", spec)
    if config.recipe == "small" and not is_demo(config):
        config.head.temperature = 16.0
        config.train.update(shots=5, queries=5)  # one model serves 1 and 5 shots
    return config
