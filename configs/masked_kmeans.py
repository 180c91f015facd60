"""Masked soft k-means (Ren et al., 2018)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("masked_kmeans", spec)
    if not config.recipe.startswith("paper"):
        config.head.update(metric="cosine", scale=10.0)
    return config
