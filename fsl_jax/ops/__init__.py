"""Array operations without parameters. Those named here are the ones that heads are made of."""

from fsl_jax.ops.masked import (
    VERY_NEGATIVE,
    class_maps,
    examples,
    masked_mean,
    masked_softmax,
    prototypes,
)
from fsl_jax.ops.neighbours import best_claims, largest, mutual_neighbours, top1
from fsl_jax.ops.similarity import cosine, inverse_norm, normalize, paired_cosine, squared_distance
from fsl_jax.ops.solving import descend, ridge_inverse

__all__ = [
    "VERY_NEGATIVE",
    "best_claims",
    "class_maps",
    "cosine",
    "descend",
    "examples",
    "inverse_norm",
    "largest",
    "masked_mean",
    "masked_softmax",
    "mutual_neighbours",
    "normalize",
    "paired_cosine",
    "prototypes",
    "ridge_inverse",
    "squared_distance",
    "top1",
]
