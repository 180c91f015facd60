"""Write RUN/report.html, one self-contained page about a finished run, and its figures as PNG.

examples:
  fsl-jax report --workdir=RUN
  fsl-jax report --workdir=RUN --config.eval.seed=1       another episode in the attention figures
  fsl-jax report --workdir=RUN --config.eval.shots=5      mistakes and confusion at 5-shot
  fsl-jax report --workdir=RUN --config.head.name=can     the figures of another head
  fsl-jax report --workdir=RUN --config.data.path=DIR     the images have moved
"""

import argparse

TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, metavar="RUN", help="a finished run")


def run(arguments: argparse.Namespace) -> None:
    from fsl_jax.report import run_report

    run_report.write(arguments.workdir, arguments.overrides)
