"""Run a study of your own or a table of either paper, skip what is done, and print the results.

examples:
  fsl-jax sweep --config=configs/can.py --vary=train.learning_rate=1e-3,3e-3 --seeds=3 --workdir=DIR
  fsl-jax sweep --config=mine.py --config=configs/protonet.py --seeds=5 --workdir=DIR --format=latex
  fsl-jax sweep can-table2 --workdir=DIR --config.data.path=MINI_IMAGENET
  fsl-jax sweep ssformers-table3 --workdir=DIR --dataset=glyphs --recipe=small
  fsl-jax sweep methods --workdir=DIR --rows='pretrain,can*' --config.backbone.from_run=RUN

A study chooses each config's values on the validation classes, and tests only those.
--config.NAME=VALUE applies to every run. In a named sweep, '--config.PATTERN:NAME=VALUE' applies to
the rows that match.

named sweeps:
"""

import argparse

from fsl_jax.cli import cluster, compare
from fsl_jax.errors import UserError
from fsl_jax.sweeps.tables import SWEEPS

TAKES_OVERRIDES = True

__doc__ += "\n".join(f"  {name:19}{sweep.title}" for name, sweep in SWEEPS.items())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, metavar="DIR", help="sweeps may share one")
    parser.add_argument("--dry-run", action="store_true", help="list the runs, and stop")
    compare.add_table_arguments(parser)
    own = parser.add_argument_group("a study").add_argument
    own("--config", action="append", metavar="FILE[:DATASET[,RECIPE]]", help="once for each method")
    own(
        "--vary",
        action="append",
        metavar="NAME=A,B",
        help="once for each option; or NAME=(3,2),(2,1)",
    )
    own("--seeds", type=int, metavar="N", help="train each so many times (1)")
    named = parser.add_argument_group("a named sweep").add_argument
    named("name", nargs="?", metavar="NAME", help="one of those above")
    named("--dataset", default="", help="in place of the table's first")
    named("--recipe", default="", help="in place of the paper's")
    named("--rows", default="", metavar="PATTERN,...", help="only these rows")
    named("--skip", default="", metavar="PATTERN,...", help="not these rows")
    cluster.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    a = arguments
    if bool(a.name) == bool(a.config):
        raise UserError(
            "Give either --config=FILE or the name of a sweep. See `fsl-jax sweep --help`."
        )
    if a.name and (a.vary or a.seeds is not None):
        raise UserError(
            "--vary and --seeds go with --config=FILE. A named sweep takes --config.seed=N."
        )
    if a.config and (a.dataset or a.recipe or a.rows or a.skip):
        raise UserError(
            "--dataset, --recipe, --rows and --skip are for named sweeps. "
            "Write --config=FILE:DATASET,RECIPE."
        )
    with cluster.joined(a, computes=not a.dry_run):
        (_study if a.config else _named)(a)


def _study(a: argparse.Namespace) -> None:
    from fsl_jax.runtime.console import say
    from fsl_jax.sweeps import study
    from fsl_jax.workdir import Workdir

    root, seeds = Workdir(a.workdir), 1 if a.seeds is None else a.seeds
    planned = study.plan(a.config, a.vary or (), seeds, root, a.overrides)
    if a.dry_run:
        say(study.listing(planned))
    else:
        study.run(planned, root, a.format, a.costs)


def _named(a: argparse.Namespace) -> None:
    from fsl_jax.runtime.console import say
    from fsl_jax.sweeps import planning, running

    sweep = planning.select(a.name, a.rows, a.skip)
    steps = planning.plan(sweep, a.workdir, a.dataset, a.recipe, a.overrides)
    if a.dry_run:
        say(running.listing(steps))
    else:
        running.run(a.name, sweep, steps, a.format, a.costs)
