"""TIM (Boudiaf et al., 2020), on a pre-trained backbone."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("tim", spec)
    config.train.steps = 0
    return config
