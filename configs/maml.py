"""MAML (Finn et al., 2017).

`--config.head.first_order` leaves out the second derivatives. After pre-training, give it
`--config.train.backbone_rate=0.01` too.
"""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import FROM_SCRATCH, recipe, train_longer


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("maml", spec)
    if config.recipe in FROM_SCRATCH:
        config.head.update(cached_blocks=3, steps=10, learning_rate=0.3)
        config.train.update(shots=5, queries=5, backbone_rate=0.3)
        train_longer(config, 800)
    return config
