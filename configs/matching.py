"""Matching Networks (Vinyals et al., 2016)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    return recipe("matching", spec)
