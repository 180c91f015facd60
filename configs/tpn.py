"""TPN (Liu et al., 2019)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("tpn", spec)
    config.train.queries = 15  # the graph is as large as a test's
    if not config.recipe.startswith("paper"):
        config.head.update(unit=True, sigma=0.2, alpha=0.6, neighbours=10, scale=10.0)
    return config
