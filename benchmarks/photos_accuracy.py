"""Accuracy, calibration and fairness of the photo classifier on CIFAR-FS, over random draws.

    python benchmarks/photos_accuracy.py --data DIR [--split val] [--heads ridge protonet]

A draw takes examples from the first 100 images of every class, and the rest are its queries.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

from fsl_jax import runtime
from fsl_jax.backbones import pretrained
from fsl_jax.classifier import examples
from fsl_jax.classifier.core import Classifier
from fsl_jax.classifier.sources import DEFAULT_HEAD, open_network
from fsl_jax.config.recipes import recipe
from fsl_jax.data import datasets
from fsl_jax.evaluation.intervals import mean_and_interval
from fsl_jax.model.network import Network

PER_CLASS = 100
BINS = 15


class Draw(NamedTuple):
    classifier: Classifier
    query: np.ndarray
    truth: np.ndarray
    true_example_labels: np.ndarray


def embedded(network: Network, data: str, split_name: str) -> np.ndarray:
    """[classes, images, P, C], read and embedded as a user's photos are."""
    config = recipe(DEFAULT_HEAD, "cifar_fs,small").data
    config.path = data
    split = datasets.load(config).splits[split_name]
    images = examples.read(network, split.images[split.first_rows(PER_CLASS)])
    tokens = np.array(list(examples.embed(network, images)))
    return tokens.reshape(len(split.classes), PER_CLASS, *tokens.shape[1:])


def draw(
    network: Network, tokens: np.ndarray, counts: Sequence[int], seed: int, swapped: int = 0
) -> Draw:
    """`counts[n]` examples of class n. Classes past them are strangers, with queries only.

    The first `swapped` classes each pass one example on to the next, under the wrong label.
    """
    rng = np.random.default_rng(seed)
    tokens = np.stack([rng.permutation(own) for own in rng.permutation(tokens)])
    support = np.concatenate([own[:count] for own, count in zip(tokens, counts, strict=False)])
    labels = np.repeat(np.arange(len(counts)), counts)
    order, firsts = np.arange(len(labels)), np.searchsorted(labels, np.arange(swapped))
    order[firsts] = np.roll(firsts, 1)
    names = [str(row) for row in range(len(labels))]
    table = examples.Examples(support[order], labels.tolist(), names, names, {})
    query = tokens[:, max(counts) :]
    truth = np.repeat(np.arange(len(query)), query.shape[1])
    return Draw(Classifier(network, table), np.concatenate(query), truth, labels[order])


def accuracy(d: Draw, self_training: bool = False) -> dict[str, float]:
    p = np.array([a.probabilities for a in d.classifier.answers(d.query, self_training)])
    confidence, hits = p.max(1), p.argmax(1) == d.truth
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    error = np.abs(np.bincount(bins, confidence - hits)).sum() / len(p)
    figures = {"accuracy": hits.mean(), "calibration error": error}
    counts = np.array([len(rows) for rows in d.classifier.examples.members])
    if np.ptp(counts):
        figures["given to the larger half"] = (counts[p.argmax(1)] == counts.max()).mean()
    elif counts[0] > 1:
        figures["leave-one-out"] = d.classifier.leave_one_out_accuracy
    return figures


def unknown(d: Draw) -> dict[str, float]:
    similarity = np.array([answer.similarities[0] for answer in d.classifier.answers(d.query)])
    refused = similarity < d.classifier.least_similarity(0.05)
    known = d.truth < len(d.classifier.examples.classes)
    return {"known refused": refused[known].mean(), "strangers refused": refused[~known].mean()}


def mislabelled(d: Draw) -> dict[str, float]:
    wrong = d.true_example_labels != d.classifier.examples.indices
    flagged = np.isin(d.classifier.examples.names, [s.image for s in d.classifier.suspects])
    return {"wrong flagged": flagged[wrong].mean(), "right flagged": flagged[~wrong].mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="", help="CIFAR-100, as for data.path")
    parser.add_argument("--split", default="test")
    parser.add_argument("--model", default=pretrained.DEFAULT)
    parser.add_argument("--heads", nargs="*", default=[], help="others to try, at 1 and 5 shots")
    parser.add_argument("--draws", type=int, default=30)
    parser.add_argument("--features", type=Path, help="an .npy file that keeps them between runs")
    arguments = parser.parse_args()
    runtime.reuse_freed_memory()

    network = open_network(arguments.model)
    if arguments.features and arguments.features.exists():
        tokens = np.load(arguments.features)
    else:
        tokens = embedded(network, arguments.data, arguments.split)
        if arguments.features:
            np.save(arguments.features, tokens)
    ways, half, lines = len(tokens), len(tokens) // 2, []

    def measure(
        name: str,
        figures: Callable[[Draw], dict[str, float]],
        counts: Sequence[int],
        network: Network = network,
        swapped: int = 0,
    ) -> None:
        seeds = range(arguments.draws)
        each = [figures(draw(network, tokens, counts, seed, swapped)) for seed in seeds]
        for figure in each[0]:
            values = 100 * np.array([own[figure] for own in each])
            lines.append((name, figure, "{:.1f} +- {:.1f}".format(*mean_and_interval(values))))

    for shots in (1, 2, 5, 20):
        measure(f"{shots}-shot", accuracy, [shots] * ways)
    measure("2 and 20 shots", accuracy, [2] * half + [20] * (ways - half))
    measure("5-shot, 4 labels wrong", mislabelled, [5] * ways, swapped=4)
    for shots in (1, 5):
        measure(f"{shots}-shot, transductive", lambda d: accuracy(d, True), [shots] * ways)
        measure(f"{shots}-shot, half the classes known", unknown, [shots] * half)
        for head in arguments.heads:
            other = network.changed({"head.name": head})
            measure(f"{shots}-shot, {head}", accuracy, [shots] * ways, other)
    print(f"{arguments.model}, {ways} {arguments.split} classes, in percent with 95% intervals")
    print(tabulate(lines, disable_numparse=True))


if __name__ == "__main__":
    main()
