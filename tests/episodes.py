"""Seeded episodes of features, and variables for a head to score them with."""

import jax
import numpy as np

from fsl_jax import heads
from fsl_jax.heads.variables import variable_shapes
from fsl_jax.learners.base import Learner

PARAMETER_FREE = ("ridge", "logistic", "simpleshot", "matching", "dn4", "deepemd", "tim", "pt_map")


def clustered(seed, ways, shots, queries, positions, channels, noise=1.0):
    """Support [N, S, P, C], query [N x queries, P, C] and its labels: noisy copies of N maps."""
    rng = np.random.default_rng(seed)
    means = rng.normal(size=(ways, 1, 1, channels)) + rng.normal(
        size=(ways, 1, positions, channels)
    )
    tokens = means + noise * rng.normal(size=(ways, shots + queries, positions, channels))
    tokens = tokens.astype(np.float32)
    query = tokens[:, shots:].reshape(-1, positions, channels)
    return tokens[:, :shots], query, np.repeat(np.arange(ways), queries)


def random_variables(head, token_shape):
    """Unlike fresh ones, these hold no zeros or ones behind which a mistake could hide."""
    rng = np.random.default_rng(1)
    shapes = variable_shapes(head, token_shape)
    if isinstance(head, heads.CentredHead):
        shapes["training"] = {"mean": np.empty(token_shape[-1])}
    if isinstance(head, Learner):
        shapes["blocks"] = jax.eval_shape(
            head.blocks.init, jax.random.key(0), np.empty((1, *token_shape))
        )

    def draw(path, like):
        if path[-1].key in ("var", "scale"):
            return rng.uniform(0.5, 1.5, like.shape).astype(np.float32)
        spread = np.prod(like.shape[:-1]) ** -0.5 if like.ndim > 1 else 0.3
        return rng.normal(0, spread, like.shape).astype(np.float32)

    return jax.tree.map_with_path(draw, shapes)
