"""SSFormers: Sparse Spatial Transformers for Few-Shot Learning (Chen et al., 2021).

The paper's K patches per image are P here, and its MK patches per class are J.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fsl_jax import ops
from fsl_jax.heads.base import Figure, Fitted, Head, check_episode, without_absent
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training

MASK_RULES = {"mutual": ops.mutual_neighbours, "best_claim": ops.best_claims}


class Projections(NamedTuple):
    """h_q, h_k and h_v of each patch: [..., P, width]."""

    query: Array
    key: Array
    value: Array


class Classes(NamedTuple):
    """Each class's patches, with zeros in the padding."""

    keys: Array  # [N, J, key_width], over the root of that width
    values: Array  # [N, J, C]
    real: Array  # [N, J]


class SSFormers(Head):
    feature_kinds: ClassVar[tuple[str, ...]] = ("pyramid", "map")
    paper_recipes: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "paper": ("mini_imagenet", "tiered_imagenet", "cifar_fs", "fc100"),
        "paper_conv": ("mini_imagenet", "tiered_imagenet"),
        "paper_semi": ("mini_imagenet",),
    }

    key_width: int = option(64, 1, 65_536)  # C' of Eq. 1; values keep the backbone's width
    mask_rule: str = option("mutual", choices=tuple(MASK_RULES))
    attention_dropout: float = option(0.0, most=0.9)
    near_identity: bool = False  # start with values unchanged, and queries equal to keys
    attention: bool = True  # False is Table 3's row without the transformer layer
    # "cosine" is Table 3's row without patch matching.
    matching: str = option("patch", choices=("patch", "cosine"))

    @nn.compact
    def prepare(self, tokens: Array) -> Projections | Array:
        if not self.attention:
            return tokens
        channels = tokens.shape[-1]
        widths = {"w_query": self.key_width, "w_key": self.key_width, "w_value": channels}
        init = _identity if self.near_identity else nn.initializers.lecun_normal()
        return Projections(
            *(tokens @ self.param(name, init, (channels, width)) for name, width in widths.items())
        )

    def fit(self, support: Support) -> Classes | Fitted:
        if not self.attention:
            return super().fit(support)
        keys, values = (_patches(x, support.mask) for x in support.tokens[1:])
        return Classes(keys / self.key_width**0.5, values, jax.lax.collapse(support.mask, 1))

    def __call__(self, state: Any, query: Any, training: Training | None = None) -> Scores:
        check_episode(state, query, Classes if self.attention else Fitted)
        if not self.attention:
            return Scores(without_absent(self._match_unaligned(state, query), state.present), {})
        keys, values, real = state
        relation = jnp.einsum("qpc,njc->qpnj", query.query, keys)  # Eq. 1
        partner, kept = self._sparse_mask(relation, real)  # Eq. 2 to 4
        # Eq. 5. The mask multiplies the logits, so a dropped patch attends to its class evenly.
        sparse = jnp.moveaxis(relation, 2, 0) * kept[..., None]  # [N, Q, P, J]
        attention = ops.masked_softmax(sparse, real[:, None, None])
        if training is not None and self.attention_dropout:
            stays = jax.random.bernoulli(training.key, 1 - self.attention_dropout, attention.shape)
            attention *= stays / (1 - self.attention_dropout)
        similarity = aligned_cosine(query.value, values, attention)  # Eq. 6 and 7
        if self.matching == "patch":
            logits = ops.largest(similarity, -1).sum(-1)  # Eq. 8
        else:
            logits = jnp.trace(similarity, axis1=-2, axis2=-1)
        return Scores(without_absent(logits.T, real.any(1)), {"kept": kept, "partner": partner})

    def recruit(self, support: Support, unlabeled: Array) -> Support:
        """Section 5.4. A support patch recruits at most one patch, so twice the slots suffice."""
        recruits, joined = mutual_recruits(support, unlabeled)
        tokens = jax.lax.collapse(unlabeled, 0, 2)[recruits]
        return Support(
            jnp.concatenate([support.tokens, tokens], 1), jnp.concatenate([support.mask, joined], 1)
        )

    @classmethod
    def untrained_options(cls, channels: int) -> dict[str, Any]:
        return {"near_identity": True, "key_width": channels}

    @property
    def usable_untrained(self) -> bool:
        return self.near_identity

    @property
    def drawn_as(self) -> Figure | None:
        return Figure.PATCHES if self.attention else None

    def _sparse_mask(self, relation: Array, real: Array) -> tuple[Array, Array]:
        """Each query patch's nearest patch among all classes' [Q, P], and whether it is kept."""
        relation = jnp.where(real, jax.lax.stop_gradient(relation), -jnp.inf)
        return jax.vmap(MASK_RULES[self.mask_rule])(jax.lax.collapse(relation, 2))

    def _match_unaligned(self, support: Support, query: Array) -> Array:
        query = ops.normalize(query)
        if self.matching == "cosine":
            return jnp.einsum("qpc,npc->qn", query, ops.normalize(ops.class_maps(support)))
        similarity = jnp.einsum("qpc,njc->qpnj", query, ops.normalize(_patches(*support)))
        return ops.largest(jnp.where(jax.lax.collapse(support.mask, 1), similarity, -1), -1).sum(1)


def aligned_cosine(query_v: Array, support_v: Array, attention: Array) -> Array:
    """Cosines [N, Q, P, P] between query values and the aligned prototypes, attention x values.

    The prototypes are [N, Q, P, C], and are not built while a class has fewer patches than
    channels: v . (a V) = (v V^T) . a, and |a V|^2 = a (V V^T) a^T with one V V^T per class.
    """
    (queries, positions, channels), (ways, patches, _) = query_v.shape, support_v.shape
    chex.assert_shape(attention, (ways, queries, positions, patches))
    if patches < channels:
        overlap = jnp.moveaxis(jnp.einsum("qic,njc->qinj", query_v, support_v), 2, 0)
        dots = jnp.einsum("nqij,nqpj->nqip", overlap, attention)
        gram = jnp.einsum("njc,nkc->njk", support_v, support_v)
        squared = jnp.sum(jnp.einsum("nqpj,njk->nqpk", attention, gram) * attention, -1)
    else:
        aligned = jnp.einsum("nqpj,njc->nqpc", attention, support_v)
        dots = jnp.einsum("qic,nqpc->nqip", query_v, aligned)
        squared = jnp.sum(aligned * aligned, -1)
    query_scale = ops.inverse_norm(jnp.sum(query_v * query_v, -1))
    return dots * ops.inverse_norm(squared)[:, :, None] * query_scale[..., None]


def mutual_recruits(support: Support, unlabeled: Array) -> tuple[Array, Array]:
    """Each support patch's nearest unlabelled patch [N, S, P], and whether that is mutual."""
    channels = unlabeled.shape[-1]
    similarity = ops.cosine(support.tokens.reshape(-1, channels), unlabeled.reshape(-1, channels))
    similarity = jnp.where(support.mask.reshape(-1, 1), similarity, -jnp.inf)
    nearest, mutual = ops.mutual_neighbours(jax.lax.stop_gradient(similarity))
    return nearest.reshape(support.mask.shape), mutual.reshape(support.mask.shape) & support.mask


def _patches(tokens: Array, mask: Array) -> Array:
    """[N, S, P, C] -> [N, J, C], with zeros in the padding."""
    return jax.lax.collapse(jnp.where(mask[..., None], tokens, 0), 1, 3)


def _identity(key: Array, shape: tuple[int, int]) -> Array:
    return jnp.eye(*shape)
