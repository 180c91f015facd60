"""LEO (Rusu et al., 2019), on a frozen backbone."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("leo", spec)
    return config
