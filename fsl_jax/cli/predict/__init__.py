"""Classify your own photos from a few examples of each class, with no training.

examples:
  fsl-jax predict --support=examples --query=photos --out=predictions.csv
  fsl-jax predict --support=examples --query=photos --top-k=3 --unknown --gallery=photos.html
  fsl-jax predict --support=examples --save=birds.fsl           embed the examples once
  fsl-jax predict --model=birds.fsl --query=photo.jpg
  fsl-jax predict --model=birds.fsl --support=more --save=birds.fsl       add examples or classes
  fsl-jax predict --support=examples --query=photos --model=RUN

--config.head.*, --config.features.* and --config.precision change the model's options, as in
--config.features.size=112, which is a quarter of the arithmetic. Where --support can be read in
two ways, --config.data.labels names its table, or is `folders`.
"""

import argparse
from pathlib import Path

from fsl_jax.errors import UserError

TAKES_OVERRIDES = True


def _path(text: str) -> Path:
    return Path(text).expanduser()  # a shell leaves the ~ of --flag=~/photos alone


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--support",
        type=_path,
        metavar="DIR",
        help="examples: a folder per class, or images and a table",
    )
    add("--query", type=_path, metavar="DIR_OR_FILE", help="the photos to classify")
    add("--out", type=_path, default="predictions.csv", metavar="FILE", help="(%(default)s)")
    add(
        "--model",
        help="a hub name, a folder with its weights, a finished run, or a saved classifier "
        "(facebook/dinov2-small)",
    )
    add("--head", metavar="NAME", help="any head (the run's own, or ridge)")
    add("--top-k", type=int, default=1, metavar="K", help="labels per photo (1)")
    add(
        "--unknown",
        type=float,
        nargs="?",
        const=0.05,
        default=0.0,
        metavar="SHARE",
        help='answer "unknown" for photos unlike all examples, at the price of this share of '
        "the others (0.05 if bare)",
    )
    add("--transductive", action="store_true", help="let the photos inform each other")
    add("--gallery", type=_path, metavar="FILE.html", help="also write a page of the photos")
    add("--save", type=_path, metavar="FILE", help="keep the classifier, to give as --model")


def run(arguments: argparse.Namespace) -> None:
    if not arguments.query and (arguments.gallery or not arguments.save):
        raise UserError("Give --query=DIR_OR_FILE to classify photos, or only --save=FILE.")
    if arguments.top_k < 1:
        raise UserError(f"--top-k must be at least 1, not {arguments.top_k}.")
    if not 0 <= arguments.unknown < 1:
        raise UserError(f"--unknown is a share below 1, such as 0.05, not {arguments.unknown}.")

    from fsl_jax.cli.predict import folders

    folders.predict(arguments)
