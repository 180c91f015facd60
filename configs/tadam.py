"""TADAM (Oreshkin et al., 2018)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import FROM_SCRATCH, recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("tadam", spec)
    config.train.global_weight = 1.0
    if not config.recipe.startswith("paper"):
        config.head.update(unit=True, scale=5.0)
        # At a faster rate, the task embedding learns the training classes by heart.
        config.train.update(shots=3, queries=5, learning_rate=1e-4, backbone_rate=1.0)
    if config.recipe in FROM_SCRATCH:
        config.head.cached_blocks = 2
    return config
