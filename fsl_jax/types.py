"""The types that pass between modules.

Axes: N classes, S support slots, Q queries, U unlabelled images, P positions (patches or map
cells), C channels, B images, E episodes.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array

Variables = dict[str, Any]
"""One module's Flax collections."""

Weights = dict[str, Variables]
"""The variables of each part of a model: `encoder`, `head` and `classifier`."""


class Support(NamedTuple):
    """The labelled side of an episode.

    The one mask covers unequal shots, pseudo-labelled queries and recruited patches.
    """

    tokens: Array  # [N, S, P, C]
    mask: Array  # [N, S, P], False on padding

    @classmethod
    def full(cls, tokens: Array) -> "Support":
        return cls(tokens, jnp.ones(tokens.shape[:-1], bool))


class Scores(NamedTuple):
    logits: Array  # [Q, N]
    extras: dict[str, Array]  # masks and attention, queries first; jit drops those not read


class Features(NamedTuple):
    """What a backbone returns."""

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
