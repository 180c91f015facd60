"""Prototypical Networks (Snell et al., 2017). With `paper_semi`, soft k-means."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("protonet", spec)
    if not config.recipe.startswith("paper"):
        config.head.update(metric="cosine", scale=10.0)
    return config
