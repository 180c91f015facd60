"""Test a finished run again. The new rows join those in RUN/results.json.

examples:
  fsl-jax eval --workdir=RUN --config.eval.episodes=2000
  fsl-jax eval --workdir=RUN --config.eval.ways=20 --config.eval.shots=1,10
  fsl-jax eval --workdir=RUN --config.eval.self_training            transductive, as CAN+T
  fsl-jax eval --workdir=RUN --config.eval.corruption=blur          or pepper, or jitter
  fsl-jax eval --workdir=RUN --config.head.name=protonet            any head that needs no training
  fsl-jax eval --workdir=RUN --config.data.name=cub --config.data.path=DIR
  fsl-jax eval --workdir=RUN --dataset=cub:DIR --dataset=folder:PHOTOS --dataset=fc100
  fsl-jax eval --workdir=RUN --config.eval.ways=5,10,20
  fsl-jax eval --workdir=RUN --config.eval.varying                  as in Meta-Dataset
"""

import argparse

from fsl_jax.cli import cluster
from fsl_jax.errors import UserError

TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, metavar="RUN", help="a finished run")
    parser.add_argument(
        "--dataset",
        action="append",
        metavar="NAME[:PATH]",
        help="in place of the run's; repeatable",
    )
    cluster.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    with cluster.joined(arguments):
        from fsl_jax import experiment

        if not arguments.dataset:
            experiment.retest(arguments.workdir, arguments.overrides)
            return
        if arguments.overrides.keys() & {"data.name", "data.path"}:
            raise UserError("--dataset=NAME:PATH takes the place of data.name and data.path.")
        places = (text.partition(":") for text in arguments.dataset)
        each = [
            {"data.name": name} | ({"data.path": path} if path else {}) for name, _, path in places
        ]
        experiment.retest_all(arguments.workdir, [arguments.overrides | own for own in each])
