"""CovaMNet (Li et al., 2019)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe, train_longer


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("covamnet", spec)
    if not config.recipe.startswith("paper"):
        config.head.update(unit=True, scale=1000.0, dropout=0.0)
        # Pre-training shapes the mean descriptor, which a covariance ignores.
        config.train.update(shots=5, queries=5, backbone_rate=1.0)
        train_longer(config, 1500)
    return config
