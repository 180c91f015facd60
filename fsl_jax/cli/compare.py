"""Print runs' results as Markdown tables, with paired differences on identical episodes.

Differences are from each table's first line, so name the baseline first. Results on other episodes
go in a table of their own.

examples:
  fsl-jax compare runs/protonet runs/can runs/ssformers
  fsl-jax compare RUN              the heads and settings that `fsl-jax eval` has tested on it
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a finished run")
    parser.add_argument("--costs", action="store_true", help="add parameter and FLOP counts")


def run(arguments: argparse.Namespace) -> None:
    from fsl_jax.evaluation import compare

    print(compare.tables(compare.of_runs(arguments.runs), arguments.costs))
