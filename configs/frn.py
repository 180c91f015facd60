"""FRN (Wertheimer et al., 2021)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("frn", spec)
    return config
