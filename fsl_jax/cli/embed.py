"""Write the features of images to an .npz file, for the dataset `features` or for your own use.

examples:
  fsl-jax embed --query=photos --out=photos.npz
  fsl-jax embed --model=RUN --query=DIR --out=maps.npz --config.features.kind=map
  fsl-jax embed --model=RUN --dataset=cifar_fs --query=cifar-100-python --out=cifar.npz
  fsl-jax --config=configs/protonet.py:features --config.data.path=cifar.npz

The file holds `features`, and as far as the images have them `labels`, `split` and `paths`.
--config.features.* and --config.precision change the model's options, and --config.data.* say how
the images are read.
"""

import argparse
from pathlib import Path

from fsl_jax.errors import UserError

TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        help="a hub name, a folder with its weights, a finished run, a saved classifier or a "
        "PyTorch checkpoint (facebook/dinov2-small)",
    )
    add("--query", default="", metavar="DIR_OR_FILE", help="the images")
    add("--dataset", default="", metavar="NAME", help="read them as this dataset, with its splits")
    add("--out", type=lambda text: Path(text).expanduser(), required=True, metavar="FILE.npz")


def run(arguments: argparse.Namespace) -> None:
    a = arguments
    if not (a.query or a.dataset):
        raise UserError("Give --query=DIR_OR_FILE, or --dataset=NAME for one that needs no path.")
    if a.out.suffix != ".npz":
        raise UserError(f"--out must end in .npz, which is what is written, unlike {a.out}.")

    from fsl_jax.classifier import export

    export.write(a.model, a.query, a.dataset, a.out, a.overrides)
