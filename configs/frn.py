"""FRN (Wertheimer et al., 2021)."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("frn", spec)
    if not config.recipe.startswith("paper"):
        config.head.update(unit=True, scale=20.0, penalty=8.0)
        config.train.update(shots=3, queries=5)
    elif config.backbone.name == "resnet12":
        config.head.update(penalty=640.0, scale=1 / 640)
    return config
