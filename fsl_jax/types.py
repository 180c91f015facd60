"""The types that pass between modules.

Axes: N classes, S support slots, Q queries, U unlabelled images, P positions (patches or map
cells), C channels, B images, E episodes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

FEATURE_KINDS = ("vector", "map", "pyramid")
MODEL_PARTS = ("encoder", "head", "classifier")

Variables = dict[str, Any]
"""One module's Flax collections, such as `params` and `batch_stats`."""

Weights = dict[str, Variables]
"""The variables of each part: `encoder`, `head`, `classifier`, and each loss term that has any."""

Prepared = Any
"""What a head's `prepare` returns: an array, or a pytree of arrays, with the images' axes first."""


def with_empty_parts(stored: Weights) -> Weights:
    """A file has no entry for an encoder or a head that has no variables."""
    return {"encoder": {}, "head": {}} | stored


class Bound(NamedTuple):
    """A module and its variables."""

    module: Any
    variables: Variables


class Support(NamedTuple):
    """The labelled side of an episode.

    The one mask covers unequal shots, absent classes, pseudo-labelled queries and recruited
    patches.
    """

    tokens: Prepared  # [N, S, P, C]
    mask: Array  # [N, S, P], False on padding

    @classmethod
    def full(cls, tokens: Prepared) -> Support:
        """A support without padding."""
        leaves = jax.tree.leaves(tokens)
        return cls(tokens, jnp.ones((*leaves[0].shape[:2], positions(tokens, 2)), bool))

    @property
    def present(self) -> Array:
        """[N], False for a class that is all padding."""
        return self.mask.any((1, 2))


def positions(tokens: Prepared, image_axes: int) -> int:
    """P of the first leaf that is [..., P, C] after its `image_axes`. Without one it is 1."""
    leaves = jax.tree.leaves(tokens)
    return next((leaf.shape[image_axes] for leaf in leaves if leaf.ndim > image_axes + 1), 1)


class Scores(NamedTuple):
    logits: Array  # [Q, N]
    extras: dict[str, Array]  # masks and attention, queries first; jit drops those not read


class Features(NamedTuple):
    """What a backbone returns if its vector is not just the mean of its map."""

    map: Array  # [B, H, W, C]
    vector: Array  # [B, C]


class Training(struct.PyTreeNode):
    """What a module needs to know in a training step. At inference it gets None instead.

    `key` and `real` are [B] for the encoder, and scalars for a head, which sees one episode.
    Keys belong to an image or an episode, never to a device, so any device count gives one result.
    """

    key: Array
    real: Array | None = None  # False on what only pads a device's share; None without padding
    step: Array | int = 0
    drop_rate: float = struct.field(pytree_node=False, default=0.0)
    axes: tuple[str, ...] = struct.field(pytree_node=False, default=())  # BatchNorm spans these
