"""Ridge regression, trained through its closed form: R2D2 (Bertinetto et al., 2019)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    return recipe("ridge", spec)
