"""LEO (Rusu et al., 2019), on a frozen backbone."""

from ml_collections import ConfigDict

from fsl_jax.config.recipes import recipe, train_longer


def get_config(spec: str = "") -> ConfigDict:
    config = recipe("leo", spec)
    # The paper's rates are for features far shorter than these.
    config.head.update(unit=True, scale=2.0, dropout=0.1, learning_rate=0.3, fine_learning_rate=0.3)
    config.train.update(optimizer="adamw", learning_rate=1e-3, backbone_rate=0.0, weight_decay=0.0)
    if not config.recipe.startswith("paper"):
        config.head.fine_steps = 15
        config.train.update(shots=5, queries=5, episodes_per_step=2)
        train_longer(config, 3000)
    return config
