"""DN4 (Li et al., 2019)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    return recipe("dn4", spec)
