"""Logistic regression on a pre-trained backbone (Tian et al., 2020)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("logistic", spec)
    config.train.steps = 0
    return config
