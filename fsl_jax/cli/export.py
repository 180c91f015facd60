"""Write a small copy of a finished run to hand to others: its options, chosen weights and results.

examples:
  fsl-jax export --workdir=RUN --out=DIR
  fsl-jax export --workdir=RUN --out=DIR --float16        half the size; `eval` gives its results

`eval`, `report`, `predict`, `embed` and `backbone.from_run` take the copy as they take RUN.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, metavar="RUN", help="a finished run")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty directory")
    parser.add_argument("--float16", action="store_true", help="round the weights")


def run(arguments: argparse.Namespace) -> None:
    from fsl_jax.workdir import export

    export.write(arguments.workdir, arguments.out, arguments.float16)
