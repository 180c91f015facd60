"""Alpha-TIM (Veilleux et al., 2021), on a pre-trained backbone."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("alpha_tim", spec)
    config.train.steps = 0
    return config
