"""DSN (Simon et al., 2020). With `paper_semi`, its mean refinement."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("dsn", spec)
    if not config.recipe.startswith("paper"):
        config.head.update(unit=True, scale=8.0, separation_weight=0.003)
        config.train.update(shots=5, queries=5)
    return config
