"""`fsl-jax predict` in a folder with weights, examples and photos."""

import csv
import os
from pathlib import Path

from albums import SMALL
from helpers import flags

from fsl_jax.classifier import storage
from fsl_jax.main import main

NAMES = ["cat", "dog", "owl"]


def predict(*args):
    support = ["--support=examples"] * (not any(arg.startswith("--support") for arg in args))
    return main(["predict", "--model=weights", *flags(SMALL), *support, *args])


def table(path="predictions.csv"):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def labels(file):
    examples = storage.load(file).examples
    pairs = zip(examples.names, examples.labels, strict=True)
    return {os.path.relpath(name): label for name, label in pairs}
