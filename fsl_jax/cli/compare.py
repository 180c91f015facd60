"""Print runs' results as tables, with paired differences on identical episodes.

Runs that differ only in their seed share a line, with their mean and spread. Differences are from
each table's first line, so name the baseline first. Results on other episodes go in a table of
their own.

examples:
  fsl-jax compare runs/protonet runs/can runs/ssformers
  fsl-jax compare RUN              the heads and settings that `fsl-jax eval` has tested on it
  fsl-jax compare runs --format=latex --costs > table.tex       all the runs in a folder
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a finished run, or a folder of them"
    )
    add_table_arguments(parser)


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=("markdown", "csv", "latex"), default="markdown")
    parser.add_argument(
        "--costs", action="store_true", help="add parameters, FLOPs, and the time per query here"
    )


def run(arguments: argparse.Namespace) -> None:
    from fsl_jax.evaluation import compare, formats

    entries = compare.of_runs(arguments.runs)
    tables = compare.tables(compare.timed(entries) if arguments.costs else entries)
    print(formats.FORMATS[arguments.format](tables, arguments.costs))
