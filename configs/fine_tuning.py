"""Fine-tuning (Dhillon et al., 2020). `--config.head.transductive` uses the queries too."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import FROM_SCRATCH, recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("fine_tuning", spec)
    config.train.steps = 0
    if config.recipe in FROM_SCRATCH:
        config.head.cached_blocks = 3
    return config
