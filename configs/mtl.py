"""Meta-transfer learning (Sun et al., 2019)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("mtl", spec)
    return config
