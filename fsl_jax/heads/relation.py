"""Relation Network (Sung et al., 2018): a small network scores each pair of feature maps."""

import math
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from fsl_jax import ops
from fsl_jax.heads.base import Head, check_episode, cross_entropy
from fsl_jax.layers import BatchNorm
from fsl_jax.types import Scores, Support, Training

POOLED_SIDE = 5  # between the two convolutions, so that maps of any size fit


class Relation(Head):
    feature_kinds: ClassVar[tuple[str, ...]] = ("map",)

    width: int = 64
    hidden_width: int = 8
    squared_error: bool = True  # the paper's loss; False is cross-entropy

    def setup(self) -> None:
        self.conv1 = nn.Conv(2 * self.width, (3, 3), use_bias=False)
        self.conv2 = nn.Conv(self.width, (3, 3), padding="VALID", use_bias=False)
        self.bn1, self.bn2 = BatchNorm(), BatchNorm()
        self.fc1, self.fc2 = nn.Dense(self.hidden_width), nn.Dense(1)

    def prepare(self, tokens: Array) -> Array:
        """An image's term in the first convolution as a class, and beside it as a query.

        Convolving two stacked maps is the sum of a convolution of each, so no pair is stacked.
        """
        return self.conv1(_square(tokens)).reshape(*tokens.shape[:-1], -1)

    def __call__(self, support: Support, query: Array, training: Training | None = None) -> Scores:
        check_episode(support, query)
        pairs = ops.class_maps(support)[..., : self.width] + query[:, None, :, self.width :]
        x = _adaptive_max_pool(nn.relu(self.bn1(_square(pairs), training)))
        x = nn.relu(self.bn2(self.conv2(x), training)).max((2, 3))
        return Scores(self.fc2(nn.relu(self.fc1(x)))[..., 0], {})

    def loss(
        self, support: Support, query: Array, labels: Array, training: Training
    ) -> tuple[Array, Scores]:
        scores = self(support, query, training)
        if not self.squared_error:
            return cross_entropy(scores.logits, labels), scores
        errors = nn.sigmoid(scores.logits) - nn.one_hot(labels, len(support.tokens))
        return jnp.mean(errors**2), scores


def _square(tokens: Array) -> Array:
    """[..., P, C] -> [..., H, W, C]."""
    *batch, positions, channels = tokens.shape
    side = math.isqrt(positions)
    return tokens.reshape(*batch, side, side, channels)


def _adaptive_max_pool(x: Array) -> Array:
    """[Q, N, H, W, C] -> [Q, N, 5, 5, C], with the windows that PyTorch takes."""
    edges = np.arange(POOLED_SIDE + 1) * x.shape[2] / POOLED_SIDE
    windows = [slice(math.floor(edges[i]), math.ceil(edges[i + 1])) for i in range(POOLED_SIDE)]
    x = jnp.stack([x[:, :, window].max(2) for window in windows], 2)
    return jnp.stack([x[:, :, :, window].max(3) for window in windows], 3)
