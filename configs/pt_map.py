"""PT-MAP (Hu et al., 2021), on a pre-trained backbone."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("pt_map", spec)
    config.train.steps = 0
    return config
