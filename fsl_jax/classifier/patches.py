"""Comparing photos patch by patch, as DN4 and SSFormers do: each patch finds its best match."""

import itertools

import jax
import numpy as np
from jax import Array

from fsl_jax import ops
from fsl_jax.classifier.embedding import padded
from fsl_jax.classifier.examples import Examples, unit
from fsl_jax.runtime import precision

OTHERS_PER_CALL = BANK = 8
OTHER_SCENES, SAME_SCENE = 0.55, 0.67  # the mean cosine of a DINOv2 patch with its best match
SHARPNESS = 2.0  # of the weights on rare patches, per standard deviation of rarity
USUAL_SHARE = 0.5  # of the mean patch, which is taken off


def best_matches(patches: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[P, D] and [K, P, D] -> the cosine of each patch's best match in each other photo: [K, P]."""
    parts = itertools.batched(others, OTHERS_PER_CALL)
    found = [_best_matches(patches, padded(part, OTHERS_PER_CALL)) for part in parts]
    return np.concatenate(found)[: len(others)]


@jax.jit
@precision.exact
def _best_matches(patches: Array, others: Array) -> Array:
    patches, others = (ops.normalize(x.astype(np.float32)) for x in (patches, others))
    return (others @ patches.T).max(1)


def bank(examples: Examples) -> np.ndarray:
    """The rows of a few examples that stand for all."""
    return examples.spread(BANK)


def same_scene(examples: Examples) -> float:
    """From 0 to 1: whether the examples show nearly the same, as under a fixed camera."""
    if not examples.patches.size or len(table := examples.patches[bank(examples)]) < 2:
        return 0.0
    each = [best_matches(own, np.delete(table, i, 0)).mean() for i, own in enumerate(table)]
    return float(np.interp(np.mean(each), (OTHER_SCENES, SAME_SCENE), (0, 1)))


def rare_part(patches: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A unit vector [D] of what sets a photo apart: the patches that other photos match worst.

    A crack is a few patches, of which a vector of the whole picture keeps little.
    """
    rarity = -best_matches(patches, others).mean(0)
    weights = np.exp(SHARPNESS * (rarity - rarity.max()) / max(rarity.std(), 1e-6))
    weights = weights / weights.sum() - USUAL_SHARE / len(weights)
    return unit(weights @ unit(patches.astype(np.float32)))
