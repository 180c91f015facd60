"""MAML (Finn et al., 2017). `--config.head.first_order` leaves out the second derivatives."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("maml", spec)
    return config
