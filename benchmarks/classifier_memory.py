"""The peak memory of fitting a classifier to very many examples, given as random features.

python benchmarks/classifier_memory.py
"""

import functools
import math
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

from fsl_jax.classifier.core import AUTO, Classifier
from fsl_jax.classifier.embedding import Embedder, Photo
from fsl_jax.classifier.examples import NO_PATCHES, Example, Examples
from fsl_jax.config.defaults import defaults
from fsl_jax.model.network import Network
from fsl_jax.runtime.memory import reusing_freed_memory

CASES = (  # the head, the classes, the examples of each, and the positions and channels of one
    (AUTO, 5000, 5, 1, 8),
    (AUTO, 1000, 50, 1, 1152),
    ("can", 1000, 5, 64, 384),
)


@reusing_freed_memory()
def measured(head: str, ways: int, shots: int, positions: int, channels: int) -> str:
    config = defaults("ridge")
    config.backbone.update(widths=(8, 8, 8, channels), pools=3)
    config.features.size = config.data.image_size = 8 * math.isqrt(positions)
    weights = Network(config, {}, ("a", "b")).model.init(jax.random.key(0))
    network = Network(config, jax.device_get(weights))
    network = network if head == AUTO else network.changed({"head.name": head})

    rng, labels = np.random.default_rng(0), np.arange(ways * shots) // shots
    tokens = rng.standard_normal((len(labels), positions, channels), np.float32)
    tokens += rng.standard_normal((ways, 1, channels), np.float32)[labels]
    photos = [Photo(str(row), own, NO_PATCHES) for row, own in enumerate(tokens)]
    examples = Examples.of(
        map(Example, labels.tolist(), map(str, range(len(labels))), photos, strict=True)
    )
    Classifier(Embedder(network), head == AUTO, examples).answers(photos[:8])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"{tokens.nbytes / 1e9:.2f} GB of features, peak {peak / 1e9:.2f} GB"


if __name__ == "__main__":
    for case in CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            print(*case, fresh.submit(functools.partial(measured, *case)).result(), flush=True)
