"""The contract of a few-shot head."""

import enum
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from fsl_jax import ops
from fsl_jax.errors import UserError
from fsl_jax.runtime import precision
from fsl_jax.types import Prepared, Scores, Support, Training, Variables, positions

State = Any
"""What a head's `fit` returns: any pytree of arrays."""


class Fitted(Support):
    """A support that has been through `prepare` and `fit`, unlike the encoder's plain tokens."""


class Figure(enum.Enum):
    """How a head's `Scores.extras` are drawn. The value names the one to lay over a query."""

    PATCHES = "kept"  # [Q, P], with `partner` [Q, P]
    CROSS_ATTENTION = "query_attention"  # [Q, N, P], with `class_attention`, `position_logits`


class Head(nn.Module):
    """Scores the queries of one episode against its support. Callers vmap over episodes.

    The work has three steps, so that each can be cached: `prepare` for each image, `fit` for each
    support, and `__call__` for each query. Only the last is required. The function `score` runs
    all three. A head's fields are its options under `config.head`.

    Attributes:
        feature_kinds: The values of `features.kind` that it can use, the usual one first.
        transductive: Whether it uses the queries together.
        calibrated: Whether its logits make fair probabilities as they are.
        paper_recipes: The recipes that follow its own paper, each with that paper's datasets.
    """

    feature_kinds: ClassVar[tuple[str, ...]] = ("map", "pyramid", "vector")
    transductive: ClassVar[bool] = False
    calibrated: ClassVar[bool] = False
    paper_recipes: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    def prepare(self, tokens: Array) -> Prepared:
        """The work that depends on one image only, which evaluation caches.

        Takes tokens [..., P, C], and returns an array or a pytree with the same leading axes.
        """
        return tokens

    def fit(self, support: Support) -> State:
        """The work that depends on the prepared support only, which the classifier caches."""
        return Fitted(*support)

    def __call__(self, state: State, query: Prepared, training: Training | None = None) -> Scores:
        """What `fit` returned, and the prepared queries [Q, ...] -> logits [Q, N]."""
        raise NotImplementedError

    def loss(
        self, state: State, query: Prepared, labels: Array, training: Training
    ) -> tuple[Array, Scores]:
        """The episode's mean loss, given the queries' `labels` [Q], and its scores."""
        scores = self(state, query, training)
        return cross_entropy(scores.logits, labels), scores

    def global_tokens(self, query: Array, scores: Scores, labels: Array) -> Array:
        """What the global classifier reads of the unprepared query, when it is trained too."""
        return query.mean(1, keepdims=True)

    def recruit(self, support: Support, unlabeled: Array) -> Support:
        """Semi-supervised heads grow the unprepared support from unlabelled images [U, P, C]."""
        raise NotImplementedError

    def prepare_episode(
        self, support: Support, query: Array, unlabeled: Array | None = None
    ) -> tuple[State, Prepared]:
        """From the encoder's tokens to the arguments of `__call__` and `loss`."""
        return fitted(self, prepared(self, support, unlabeled)), self.prepare(query)

    @classmethod
    def semi_supervised(cls) -> bool:
        return cls.recruit is not Head.recruit

    @classmethod
    def untrained_options(cls, channels: int) -> dict[str, Any]:
        """The options that suit a backbone which did not train with this head."""
        return {}

    @classmethod
    def from_torch(cls, state: dict[str, Any]) -> tuple[dict[str, Any], Variables]:
        """Its options and variables, which it takes out of its authors' PyTorch `state`."""
        return {}, {}

    @property
    def trainable(self) -> bool:
        """Whether it can have an episodic stage."""
        return not self.transductive

    @property
    def usable_untrained(self) -> bool:
        """Whether its parameters, if it has any, give fair answers as they are initialised."""
        return False

    @property
    def drawn_as(self) -> Figure | None:
        """The figure that reports and galleries draw of it, if any."""
        return None

    @nn.nowrap
    def measured_scale(self, shots: float) -> float | None:
        """What its logits must be multiplied by to make probabilities, if that is known."""
        return None


class VectorHead(Head):
    """A head that sees each image as one vector, the mean of its tokens: [..., 1, C]."""

    feature_kinds: ClassVar[tuple[str, ...]] = ("vector", "map", "pyramid")

    def prepare(self, tokens: Array) -> Prepared:
        return tokens.mean(-2, keepdims=True)


class UnitHead(VectorHead):
    """A head that sees each image as a unit vector."""

    def prepare(self, tokens: Array) -> Prepared:
        return ops.normalize(super().prepare(tokens))


class Vectors(NamedTuple):
    vectors: Array  # [..., 1, C]


class MaybeUnitHead(VectorHead):
    """A head whose paper takes vectors as they are. Pre-trained ones do better at unit length."""

    unit: bool = False

    def prepare(self, tokens: Array) -> Vectors:
        vectors = super().prepare(tokens)
        return Vectors(ops.normalize(vectors) if self.unit else vectors)


class CentredHead(VectorHead):
    """A head of unit vectors, taken from the mean feature of the training classes.

    That mean is no parameter: `inference.with_training_mean` measures it. Until then it is zero.
    """

    def prepare(self, tokens: Array) -> Prepared:
        return ops.normalize(super().prepare(tokens) - self.get_variable("training", "mean", 0.0))


@precision.exact
def score(head: Head, support: Support, query: Array, unlabeled: Array | None = None) -> Scores:
    """Score one episode from the encoder's tokens, with nothing cached.

    Args:
        head: A head that is bound to its variables.
        support: Tokens [N, S, P, C] and their mask [N, S, P].
        query: Tokens [Q, P, C].
        unlabeled: Tokens [U, P, C], for a semi-supervised head.

    Example:
        logits = score(ProtoNet().bind({}), Support.full(tokens), query).logits
    """
    logits, extras = head(*head.prepare_episode(support, query, unlabeled))
    return Scores(without_absent(logits, support.present), extras)


def prepared(head: Head, support: Support, unlabeled: Array | None = None) -> Support:
    """The encoder's support, grown from any unlabelled images and prepared."""
    if unlabeled is not None and len(unlabeled):
        support = head.recruit(support, unlabeled)
    tokens, mask = head.prepare(support.tokens), support.mask
    if (count := positions(tokens, 2)) != mask.shape[2]:  # an image's positions were pooled
        mask = jnp.repeat(mask.any(-1, keepdims=True), count, -1)
    return Support(tokens, mask)


def fitted(head: Head, support: Support) -> State:
    state = head.fit(support)
    return Fitted(*state) if type(state) is Support else state


def check_episode(state: State, query: Prepared, kind: type | None = None) -> None:
    """Refuse tokens straight from the encoder, a state of another `kind`, and unlike shapes."""
    if type(state) is Support or not isinstance(state, kind or object):
        raise UserError(
            "A head takes what its own `prepare` and `fit` return. To score the encoder's tokens, "
            "call fsl_jax.heads.score(head, support, query)."
        )
    if isinstance(state, Fitted):
        chex.assert_shape(state.mask, (None, None, positions(query, 1)))
        for own, other in zip(*map(jax.tree.leaves, (state.tokens, query)), strict=True):
            chex.assert_shape(own, (*state.mask.shape[:2], *other.shape[1:]))


def without_absent(logits: Array, present: Array) -> Array:
    """Logits with which a class that is all padding cannot win. `present` is broadcast."""
    return jnp.where(present, logits, ops.VERY_NEGATIVE)


def unit_support(support: Support) -> Support:
    """Each image as the unit vector along the mean of its tokens: [N, S, 1, C]."""
    vectors = ops.normalize(ops.masked_mean(support.tokens, support.mask, 2))
    return Support(vectors[:, :, None], support.mask.any(-1, keepdims=True))


def learned_factor(head: nn.Module, name: str) -> Array:
    """A positive parameter that starts at 1. It is held as its logarithm."""
    return jnp.exp(head.param(name, nn.initializers.zeros, ()))


def support_cross_entropy(logits: Array, support: Support) -> Array:
    """Of the support's own logits [NS, N]. Each class weighs the same, and padding nothing."""
    ways, slots = support.mask.shape[:2]
    log_p = nn.log_softmax(without_absent(logits, support.present)).reshape(ways, slots, ways)
    own = jnp.diagonal(log_p, axis1=0, axis2=2).T[..., None]
    return -ops.masked_mean(own, support.mask.any(-1), 1).sum() / support.present.sum()


def cross_entropy(logits: Array, labels: Array) -> Array:
    """The mean over queries, and over positions if logits are [Q, P, N] and not [Q, N]."""
    labels = labels.reshape(-1, *[1] * (logits.ndim - 2))
    return optax.softmax_cross_entropy(logits, nn.one_hot(labels, logits.shape[-1])).mean()
