"""Classifiers over Gaussian classes, which are given as tokens and need no photos."""

import numpy as np

from fsl_jax.classifier.core import Classifier
from fsl_jax.classifier.embedding import Embedder, Photo
from fsl_jax.classifier.examples import NO_PATCHES, Example, Examples


def centres(ways, seed):
    return np.random.default_rng([seed, 1]).normal(size=(ways, 1, 32))


def clusters(network, counts, seed, spread=1.0, queries=200, shares=None, auto=False):
    """A classifier with `counts[n]` examples of class n; and queries with their labels."""
    rng, ways = np.random.default_rng(seed), np.arange(len(counts))
    labels, truth = np.repeat(ways, counts), np.resize(np.repeat(ways, shares or 1), queries)
    means = centres(len(counts), seed)
    tokens, query = (np.float32(rng.normal(means[y], spread)) for y in (labels, truth))
    rows = [
        Example(label, str(row), Photo(f"{row:06}", own, NO_PATCHES))
        for row, (label, own) in enumerate(zip(labels.tolist(), tokens, strict=True))
    ]
    return Classifier(Embedder(network), auto, Examples.of(rows)), query, truth


def answers(classifier, query):
    return classifier.answers([Photo("", own, NO_PATCHES) for own in query])


def probabilities(classifier, query, together=False):
    found = answers(classifier, query)
    return np.array([x.probabilities for x in (classifier.together(found) if together else found)])
