"""Few-shot image classification: train a model, then test it. The same command resumes a run.

examples:
  fsl-jax --config=configs/ssformers.py                   a demonstration on built-in data
  fsl-jax --config=configs/can.py:cifar_fs,small --config.data.path=DIR --workdir=RUN
  fsl-jax --config=configs/ssformers.py:mini_imagenet --config.data.path=DIR --config.train.shots=5

datasets: glyphs, cifar_fs, fc100, mini_imagenet, tiered_imagenet, cub, omniglot, folder, tfds,
          features (an .npz file of them, in place of images)
recipes:  small and strong (for a CPU), fast (for one accelerator), paper, paper_conv,
          paper_semi, pretrained (on a frozen DINOv2)

--config.NAME=VALUE sets any option, and --print-config lists them all. The common ones:
  data.path, seed, pretrain.steps, train.steps, checkpoint_every,
  train.ways, train.shots, train.queries, eval.ways, eval.shots, eval.queries, eval.episodes
"""

import argparse
import re

from fsl_jax.cli import cluster

TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", required=True, metavar="FILE[:DATASET[,RECIPE]]", help="the method to train"
    )
    parser.add_argument(
        "--workdir", metavar="RUN", help="where the run is kept (runs/METHOD-DATASET-RECIPE)"
    )
    parser.add_argument("--print-config", action="store_true", help="print all options, and stop")
    cluster.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    with cluster.joined(arguments, not arguments.print_config):  # a config file may use a device
        _train(arguments)


def _train(arguments: argparse.Namespace) -> None:
    from fsl_jax.config import checks, loading

    config = loading.load(arguments.config, arguments.overrides)
    checks.settings(config)
    if arguments.print_config:
        for name, value in loading.flatten(config).items():
            print(f"{name} = {value!r}")
        return

    from fsl_jax import experiment

    name = re.sub(r"\W", "_", config.method)
    experiment.run(config, arguments.workdir or f"runs/{name}-{config.data.name}-{config.recipe}")
