"""DSN (Simon et al., 2020). With `paper_semi`, its mean refinement."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("dsn", spec)
    return config
