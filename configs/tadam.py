"""TADAM (Oreshkin et al., 2018)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("tadam", spec)
    return config
