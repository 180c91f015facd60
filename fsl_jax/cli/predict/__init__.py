"""Classify your own photos from a few examples of each class, with no training.

examples:
  fsl-jax predict --support=examples --query=photos --out=predictions.csv
  fsl-jax predict --support=examples --query=photos --top-k=3 --unknown --gallery=photos.html
  fsl-jax predict --support=examples --save=birds.fsl           embed the examples once
  fsl-jax predict --model=birds.fsl --query=photo.jpg
  fsl-jax predict --model=birds.fsl --support=more --save=birds.fsl       add examples or classes
  fsl-jax predict --support=examples --query=photos --model=RUN
  fsl-jax predict --support examples corrections.csv --query=photos --sort-into=sorted
  fsl-jax predict --classes=cat,dog --query=photos              by the names alone
  fsl-jax predict --support=good_parts --query=photos           one class: what is unlike it?

--config.head.*, --config.features.* and --config.precision change the model's options. Where
--support can be read in two ways, --config.data.labels names its table, or is `folders`.
"""

import argparse
import csv
import unicodedata
from pathlib import Path
from typing import Any

from fsl_jax.errors import UserError

TAKES_OVERRIDES = True


def _path(text: str) -> Path:
    return Path(text).expanduser()  # a shell leaves the ~ of --flag=~/photos alone


def _names(text: str) -> list[str]:
    """A name that has a comma is given in double quotes."""
    cells = next(csv.reader([" ".join(text.split())], skipinitialspace=True), [])
    return [unicodedata.normalize("NFC", cell.strip()) for cell in cells if cell.strip()]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    several: Any = {"nargs": "+", "action": "extend", "default": []}
    add(
        "--support",
        type=_path,
        metavar="DIR_OR_TABLE",
        help="examples: a folder per class, or a table of paths and labels; a later label wins",
        **several,
    )
    add("--classes", type=_names, default=[], metavar="A,B", help="classes that need no examples")
    add("--forget", metavar="PATH_OR_CLASS", help="examples to leave out", **several)
    add("--query", type=_path, metavar="DIR_OR_FILE", help="the photos to classify", **several)
    add("--out", default="predictions.csv", help="a .csv or .tsv, a folder, or - (%(default)s)")
    add(
        "--model",
        help="a hub name, a folder with its weights, a finished run, or a saved classifier "
        "(SigLIP 2 with DINOv2; facebook/dinov2-small alone is three times as fast)",
    )
    add("--head", metavar="NAME", help="any head (the run's own, or auto)")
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
    add("--fine-tune", action="store_true", help="adapt the network, if that proves better")
    add("--next", type=int, metavar="N", help="name so many photos to label next (5)")
    add("--gallery", type=_path, metavar="FILE.html", help="a page to check and correct labels in")
    add("--sort-into", type=_path, metavar="DIR", help="copy the photos into a folder per label")
    add("--link", action="store_true", help="sort by links, in place of copies")
    add("--save", type=_path, metavar="FILE", help="keep the classifier, to give as --model")


def run(arguments: argparse.Namespace) -> None:
    if not arguments.query and (arguments.gallery or arguments.sort_into or not arguments.save):
        raise UserError("Give --query=DIR_OR_FILE to classify photos, or only --save=FILE.")
    if arguments.top_k < 1:
        raise UserError(f"--top-k must be at least 1, not {arguments.top_k}.")
    if not 0 <= arguments.unknown < 1:
        raise UserError(f"--unknown is a share below 1, such as 0.05, not {arguments.unknown}.")
    if arguments.link and not arguments.sort_into:
        raise UserError("--link needs --sort-into=DIR.")

    from fsl_jax.classifier import advice
    from fsl_jax.cli.predict import learning

    advice.check_count(arguments.next or 0)
    learning.predict(arguments)
