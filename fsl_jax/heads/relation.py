"""Relation Network (Sung et al., 2018): a small network scores each pair of feature maps."""

import functools
import math
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.base import Head, check_episode, cross_entropy, without_absent
from fsl_jax.layers import BatchNorm, winograd
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training

POOLED_SIDE = 5  # between the two convolutions, so that maps of any size fit


class Halves(NamedTuple):
    """An image's term in the first convolution. Each is [..., P, width]."""

    as_class: Array
    as_query: Array


class Classes(NamedTuple):
    maps: Array  # [N, P, width], the mean of each class's halves
    present: Array  # [N]


class UnpaddedConv(nn.Module):
    """A 3 x 3 convolution without bias: [5, 5, ..., C] -> [3, 3, ..., width]."""

    width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (3, 3, x.shape[-1], self.width)
        return winograd.one_tile(x, self.param("kernel", nn.initializers.lecun_normal(), shape))


class Relation(Head):
    feature_kinds: ClassVar[tuple[str, ...]] = ("map",)

    width: int = option(64, 1, 65_536)
    hidden_width: int = option(8, 1, 65_536)
    squared_error: bool = True  # the paper's loss; False is cross-entropy

    def setup(self) -> None:
        self.conv1 = nn.Conv(2 * self.width, (3, 3), use_bias=False)
        self.conv2 = UnpaddedConv(self.width)
        self.bn1, self.bn2 = BatchNorm(), BatchNorm()
        self.fc1, self.fc2 = nn.Dense(self.hidden_width), nn.Dense(1)

    def prepare(self, tokens: Array) -> Halves:
        """Convolving two stacked maps is the sum of a convolution of each, so none are stacked."""
        convolved = self.conv1(_square(tokens)).reshape(*tokens.shape[:-1], -1)
        return Halves(*jnp.split(convolved, 2, -1))

    def fit(self, support: Support) -> Classes:
        return Classes(ops.masked_mean(support.tokens.as_class, support.mask, 1), support.present)

    def __call__(self, state: Classes, query: Halves, training: Training | None = None) -> Scores:
        check_episode(state, query, Classes)
        # With the positions first, pooling and the convolution work on whole blocks of memory.
        maps, halves = (jnp.moveaxis(_square(x), 0, 2) for x in (state.maps, query.as_query))
        pairs = maps[:, :, None] + halves[:, :, :, None]  # [H, W, Q, N, width]
        x = nn.relu(_adaptive_max_pool(self.bn1(pairs, training)))
        x = nn.relu(self.bn2(self.conv2(x), training))
        x = functools.reduce(jnp.maximum, lax.collapse(x, 0, 2))
        return Scores(without_absent(self.fc2(nn.relu(self.fc1(x)))[..., 0], state.present), {})

    def loss(
        self, state: Classes, query: Halves, labels: Array, training: Training
    ) -> tuple[Array, Scores]:
        scores = self(state, query, training)
        if not self.squared_error:
            return cross_entropy(scores.logits, labels), scores
        errors = nn.sigmoid(scores.logits) - nn.one_hot(labels, len(state.maps))
        return jnp.mean(errors**2, where=state.present), scores


def _square(tokens: Array) -> Array:
    """[..., P, C] -> [..., H, W, C]."""
    *batch, positions, channels = tokens.shape
    side = math.isqrt(positions)
    return tokens.reshape(*batch, side, side, channels)


def _adaptive_max_pool(x: Array) -> Array:
    """[H, W, ...] -> [5, 5, ...], with the windows that PyTorch takes."""
    edges = np.arange(POOLED_SIDE + 1) * len(x) / POOLED_SIDE
    windows = [range(math.floor(edges[i]), math.ceil(edges[i + 1])) for i in range(POOLED_SIDE)]
    for axis in (0, 1):
        lines = [lax.index_in_dim(x, i, axis) for i in range(x.shape[axis])]
        pooled = [functools.reduce(jnp.maximum, (lines[i] for i in window)) for window in windows]
        x = jnp.concatenate(pooled, axis)
    return x
