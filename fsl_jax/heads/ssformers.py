"""SSFormers: Sparse Spatial Transformers for Few-Shot Learning (Chen et al., 2021).

The paper's K patches per image are P here, and its MK patches per class are J.
"""

from typing import ClassVar

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fsl_jax import ops
from fsl_jax.errors import check_choice
from fsl_jax.heads.base import Head, check_episode
from fsl_jax.types import Scores, Support, Training

MASK_RULES = {"mutual": ops.mutual_neighbours, "best_claim": ops.best_claims}


class SSFormers(Head):
    feature_kinds: ClassVar[tuple[str, ...]] = ("pyramid", "map")

    key_width: int = 64  # C' of Eq. 1; values keep the backbone's width
    mask_rule: str = "mutual"
    attention_dropout: float = 0.0
    near_identity: bool = False  # start with values unchanged, and queries equal to keys
    attention: bool = True  # False is Table 3's row without the transformer layer
    matching: str = "patch"  # "cosine" is Table 3's row without patch matching

    @nn.compact
    def prepare(self, tokens: Array) -> Array:
        """The projections h_q, h_k and h_v, side by side in the last axis."""
        if not self.attention:
            return tokens
        channels = tokens.shape[-1]
        widths = {"w_query": self.key_width, "w_key": self.key_width, "w_value": channels}
        init = _identity if self.near_identity else nn.initializers.lecun_normal()
        matrices = [self.param(name, init, (channels, width)) for name, width in widths.items()]
        return tokens @ jnp.concatenate(matrices, 1)

    def __call__(self, support: Support, query: Array, training: Training | None = None) -> Scores:
        check_episode(support, query)
        check_choice("head.matching", self.matching, ("patch", "cosine"))
        ways, _, _, channels = support.tokens.shape
        real = support.mask.reshape(ways, -1)  # [N, J]
        patches = jnp.where(real[..., None], support.tokens.reshape(ways, -1, channels), 0)
        if not self.attention:
            return self._match_unaligned(support, query, patches, real)

        sections = (self.key_width, 2 * self.key_width)
        query_q, _, query_v = jnp.split(query, sections, -1)
        _, support_k, support_v = jnp.split(patches, sections, -1)
        relation = jnp.einsum("qpc,njc->qpnj", query_q, support_k / self.key_width**0.5)  # Eq. 1
        partner, kept = self._sparse_mask(relation, real)  # Eq. 2 to 4
        # Eq. 5. The mask multiplies the logits, so a dropped patch attends to its class evenly.
        sparse = jnp.moveaxis(relation, 2, 0) * kept[..., None]  # [N, Q, P, J]
        attention = ops.masked_softmax(sparse, real[:, None, None])
        if training is not None and self.attention_dropout:
            stays = jax.random.bernoulli(training.key, 1 - self.attention_dropout, attention.shape)
            attention *= stays / (1 - self.attention_dropout)
        similarity = aligned_cosine(query_v, support_v, attention)  # Eq. 6 and 7
        if self.matching == "patch":
            logits = similarity.max(-1).sum(-1)  # Eq. 8
        else:
            logits = jnp.trace(similarity, axis1=-2, axis2=-1)
        return Scores(logits.T, {"kept": kept, "partner": partner})

    def recruit(self, support: Support, unlabeled: Array) -> Support:
        """Section 5.4. A support patch recruits at most one patch, so twice the slots suffice."""
        recruits, joined = mutual_recruits(support, unlabeled)
        tokens = unlabeled.reshape(-1, unlabeled.shape[-1])[recruits]
        return Support(
            jnp.concatenate([support.tokens, tokens], 1), jnp.concatenate([support.mask, joined], 1)
        )

    def _sparse_mask(self, relation: Array, real: Array) -> tuple[Array, Array]:
        """Each query patch's nearest patch among all classes' [Q, P], and whether it is kept."""
        check_choice("head.mask_rule", self.mask_rule, MASK_RULES)
        relation = jnp.where(real, jax.lax.stop_gradient(relation), -jnp.inf)
        return jax.vmap(MASK_RULES[self.mask_rule])(jax.lax.collapse(relation, 2))

    def _match_unaligned(
        self, support: Support, query: Array, patches: Array, real: Array
    ) -> Scores:
        query = ops.normalize(query)
        if self.matching == "cosine":
            maps = ops.normalize(ops.class_maps(support))
            return Scores(jnp.einsum("qpc,npc->qn", query, maps), {})
        similarity = jnp.einsum("qpc,njc->qpnj", query, ops.normalize(patches))
        return Scores(jnp.where(real, similarity, -1).max(-1).sum(1), {})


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


def _identity(key: Array, shape: tuple[int, int]) -> Array:
    return jnp.eye(*shape)
