"""What `--model` names -> the network behind a classifier."""

from pathlib import Path

from fsl_jax.backbones import pretrained, torch_files
from fsl_jax.config import loading
from fsl_jax.config.defaults import defaults
from fsl_jax.errors import UserError
from fsl_jax.heads import Head, find
from fsl_jax.learners.base import Learner
from fsl_jax.model.network import Network

DEFAULT_HEAD = "ridge"


def default_model(head: str | None) -> str:
    """Heads that compare positions, or adapt the network, get the light one."""
    kind = find(head or DEFAULT_HEAD)
    by_vectors = kind.feature_kinds[0] == "vector" and not issubclass(kind, Learner)
    return pretrained.PAIR if by_vectors else pretrained.DEFAULT


def is_run(source: str) -> bool:
    return "://" in source or Path(source, "checkpoints").expanduser().is_dir()


def open_network(source: str, dataset: str = "", saved_by: str = "") -> Network:
    """The network of a finished run, a hub name, a folder with published weights or a PyTorch file.

    That file's code may prepare the images of one `dataset` unlike those of another.
    """
    if is_run(source):
        from fsl_jax.workdir import Workdir  # Orbax is slow to import

        config, weights, about = Workdir(source).trained()
        if config.backbone.given_shape:
            raise UserError(
                f"{source} trained on features, and has no backbone to see images with."
            )
        config.data.image_size = about.get("image_size", config.data.image_size)
        weights = {part: weights[part] for part in ("encoder", "head")}
        return Network(config, weights, tuple(about["training_classes"]))
    config = defaults(DEFAULT_HEAD)
    if torch_files.is_one(source):
        options, encoder, *_ = torch_files.read(source, saved_by, dataset, Head.from_torch)
        loading.override(config, {"data.image_size": options["features.size"]} | options)
        return Network(config, {"encoder": encoder, "head": {}})
    config.backbone.update(name=source, architecture=pretrained.architecture(source))
    backbone = pretrained.build(config.backbone.architecture)
    config.features.size = config.data.image_size = backbone.preprocessing.size
    return Network(config, {"encoder": pretrained.encoder_variables(source, backbone), "head": {}})
