"""Write RUN/report.html, one self-contained page about a finished run, and its figures as PNG.

examples:
  fsl-jax report --workdir=RUN
  fsl-jax report --workdir=RUN --format=pdf               the figures for a paper, or svg
  fsl-jax report --workdir=RUN --config.eval.seed=1       another episode in the attention figures
  fsl-jax report --workdir=RUN --config.eval.shots=5      mistakes and confusion at 5-shot
  fsl-jax report --workdir=RUN --config.head.name=can     the figures of another head
  fsl-jax report --workdir=RUN --config.data.path=DIR     the images have moved
"""

import argparse

TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, metavar="RUN", help="a finished run")
    parser.add_argument(
        "--format",
        action="append",
        choices=("png", "pdf", "svg"),
        help="the figures in this form too",
    )
    parser.add_argument("--out", default="", metavar="DIR", help="write there, and not in RUN")


def run(arguments: argparse.Namespace) -> None:
    from fsl_jax.report import run_report

    run_report.write(arguments.workdir, arguments.overrides, arguments.format or (), arguments.out)
