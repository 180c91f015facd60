"""What `--model` names -> the network behind a classifier."""

from pathlib import Path

from fsl_jax.backbones import pretrained
from fsl_jax.config.defaults import defaults
from fsl_jax.model.network import Network

DEFAULT_HEAD = "ridge"


def open_network(source: str) -> Network:
    """The network of a finished run, a hub name, or a folder with published weights."""
    if "://" in source or Path(source, "checkpoints").expanduser().is_dir():
        from fsl_jax.workdir import Workdir  # Orbax is slow to import

        config, weights, about = Workdir(source).trained()
        config.data.image_size = about.get("image_size", config.data.image_size)
        return Network(config, {part: weights[part] for part in ("encoder", "head")})
    config = defaults(DEFAULT_HEAD)
    config.backbone.update(name=source, architecture=pretrained.architecture(source))
    backbone = pretrained.build(config.backbone.architecture)
    config.features.size = config.data.image_size = backbone.preprocessing.size
    return Network(config, {"encoder": pretrained.encoder_variables(source, backbone), "head": {}})
