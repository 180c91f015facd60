"""Test a finished run again. The new rows join those in RUN/results.json.

examples:
  fsl-jax eval --workdir=RUN --config.eval.episodes=2000
  fsl-jax eval --workdir=RUN --config.eval.ways=20 --config.eval.shots=1,10
  fsl-jax eval --workdir=RUN --config.eval.self_training            transductive, as CAN+T
  fsl-jax eval --workdir=RUN --config.eval.corruption=blur          or pepper, or jitter
  fsl-jax eval --workdir=RUN --config.head.name=protonet            any head that needs no training
  fsl-jax eval --workdir=RUN --config.data.name=cub --config.data.path=DIR
"""

import argparse

from fsl_jax.cli import cluster

TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, metavar="RUN", help="a finished run")
    cluster.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    with cluster.joined(arguments):
        from fsl_jax import experiment

        experiment.retest(arguments.workdir, arguments.overrides)
