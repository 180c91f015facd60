"""Run a table of either paper, skip what is done, and print it beside the published figures.

examples:
  fsl-jax sweep can-table2 --workdir=DIR --config.data.path=MINI_IMAGENET
  fsl-jax sweep ssformers-table3 --workdir=DIR --dataset=glyphs --recipe=small
  fsl-jax sweep methods --workdir=DIR --dry-run                      list the rows
  fsl-jax sweep methods --workdir=DIR --rows='pretrain,can*' --config.backbone.from_run=RUN

--config.NAME=VALUE applies to every row, and '--config.PATTERN:NAME=VALUE' to those that match.

sweeps:
"""

import argparse

from fsl_jax.cli import cluster
from fsl_jax.sweeps.tables import SWEEPS

TAKES_OVERRIDES = True

__doc__ += "\n".join(f"  {name:19}{sweep.title}" for name, sweep in SWEEPS.items())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="one of the sweeps above")
    parser.add_argument("--workdir", required=True, metavar="DIR", help="sweeps may share one")
    parser.add_argument("--dataset", default="", help="in place of the table's first")
    parser.add_argument("--recipe", default="", help="in place of the paper's")
    parser.add_argument("--rows", default="", metavar="PATTERN,...", help="only these rows")
    parser.add_argument("--skip", default="", metavar="PATTERN,...", help="not these rows")
    parser.add_argument("--dry-run", action="store_true", help="list the rows, and stop")
    cluster.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    with cluster.joined(arguments, computes=not arguments.dry_run):
        _sweep(arguments)


def _sweep(arguments: argparse.Namespace) -> None:
    from fsl_jax.runtime.console import say
    from fsl_jax.sweeps import planning, running

    sweep = planning.select(arguments.name, arguments.rows, arguments.skip)
    steps = planning.plan(
        sweep, arguments.workdir, arguments.dataset, arguments.recipe, arguments.overrides
    )
    if arguments.dry_run:
        say(running.listing(steps))
    else:
        running.run(sweep, steps)
