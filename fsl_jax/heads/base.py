"""The contract of a few-shot head."""

from typing import ClassVar

import chex
import flax.linen as nn
import optax
from jax import Array

from fsl_jax import ops
from fsl_jax.types import Scores, Support, Training


class Head(nn.Module):
    """Scores the queries of one episode against its support. Callers vmap over episodes.

    A head's dataclass fields are its options under `config.head`.
    """

    feature_kinds: ClassVar[tuple[str, ...]] = ("vector", "map", "pyramid")  # usual one first
    transductive: ClassVar[bool] = False  # uses the queries together, and only at test time

    def prepare(self, tokens: Array) -> Array:
        """The work that depends on one image only, which evaluation caches: [..., P, C] in."""
        return tokens

    def __call__(self, support: Support, query: Array, training: Training | None = None) -> Scores:
        """Prepared support [N, S, P, C] and query [Q, P, C] -> logits [Q, N]."""
        raise NotImplementedError

    def loss(
        self, support: Support, query: Array, labels: Array, training: Training
    ) -> tuple[Array, Scores]:
        scores = self(support, query, training)
        return cross_entropy(scores.logits, labels), scores

    def global_tokens(self, query: Array, scores: Scores, labels: Array) -> Array:
        """What the global classifier reads of the unprepared query, when it is trained too."""
        return query.mean(1, keepdims=True)

    def recruit(self, support: Support, unlabeled: Array) -> Support:
        """Semi-supervised heads grow the unprepared support from unlabelled images [U, P, C]."""
        raise NotImplementedError

    def prepare_episode(
        self, support: Support, query: Array, unlabeled: Array | None = None
    ) -> tuple[Support, Array]:
        """From the encoder's tokens to the arguments of `__call__`, with nothing cached."""
        if unlabeled is not None and len(unlabeled):
            support = self.recruit(support, unlabeled)
        tokens = self.prepare(support.tokens)
        # A head that pools an image's positions keeps one flag for it.
        mask = support.mask if tokens.shape[2] > 1 else support.mask.any(-1, keepdims=True)
        return Support(tokens, mask), self.prepare(query)


class VectorHead(Head):
    """A head that sees each image as one vector, the mean of its tokens."""

    def prepare(self, tokens: Array) -> Array:
        return tokens.mean(-2, keepdims=True)


class UnitHead(VectorHead):
    """A head that sees each image as a unit vector."""

    def prepare(self, tokens: Array) -> Array:
        return ops.normalize(super().prepare(tokens))


class CentredHead(VectorHead):
    """A head of unit vectors, taken from the mean feature of the training classes.

    That mean is no parameter: `inference.with_training_mean` measures it. Until then it is zero.
    """

    def prepare(self, tokens: Array) -> Array:
        return ops.normalize(super().prepare(tokens) - self.get_variable("training", "mean", 0.0))


def check_episode(support: Support, query: Array) -> None:
    chex.assert_shape(support.tokens, (None, None, *query.shape[1:]))
    chex.assert_shape(support.mask, support.tokens.shape[:3])


def cross_entropy(logits: Array, labels: Array) -> Array:
    """The mean over queries, and over positions if logits are [Q, P, N] and not [Q, N]."""
    labels = labels.reshape(-1, *[1] * (logits.ndim - 2))
    return optax.softmax_cross_entropy(logits, nn.one_hot(labels, logits.shape[-1])).mean()
