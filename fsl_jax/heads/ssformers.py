"""SSFormers: Sparse Spatial Transformers for Few-Shot Learning (Chen et al., 2021).

The paper's K patches per image are P here, and its MK patches per class are J.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.base import Figure, Fitted, Head, check_episode, without_absent
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training, Variables

MASK_RULES = {  # relations [P, NJ] -> each patch's partner, and whether the patch is kept
    "mutual": ops.mutual_neighbours,
    "best_claim": ops.best_claims,
    "none": lambda relation: (relation.argmax(-1), jnp.ones(len(relation), bool)),
}
MATCHINGS = {  # cosines [N, Q, P, P] -> logits [N, Q]
    "patch": lambda similarity: ops.largest(similarity, -1).sum(-1),  # Eq. 8
    "cosine": lambda similarity: jnp.trace(similarity, axis1=-2, axis2=-1),
}
BLOCK_SHARE, LEAST_BLOCK = 0.6, 8  # of the queries: a trained model keeps about two blocks
MOST_KEPT_IF_SPARSE = 0.3  # of the patches


class Projections(NamedTuple):
    """h_q, h_k and h_v of each patch: [..., P, width]."""

    query: Array
    key: Array
    value: Array
    to_unit: Array  # [..., P], 1 / each value's norm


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
    matching: str = option("patch", choices=tuple(MATCHINGS))

    @nn.compact
    def prepare(self, tokens: Array) -> Projections | Array:
        if not self.attention:
            return tokens
        channels = tokens.shape[-1]
        widths = {"w_query": self.key_width, "w_key": self.key_width, "w_value": channels}
        init = _identity if self.near_identity else nn.initializers.lecun_normal()
        query, key, value = (
            tokens @ self.param(name, init, (channels, width)) for name, width in widths.items()
        )
        return Projections(query, key, value, ops.inverse_norm(jnp.sum(value * value, -1)))

    def fit(self, support: Support) -> Classes | Fitted:
        if not self.attention:
            return super().fit(support)
        keys, values = (_patches(x, support.mask) for x in support.tokens[1:3])
        return Classes(keys / self.key_width**0.5, values, lax.collapse(support.mask, 1))

    def __call__(self, state: Any, query: Any, training: Training | None = None) -> Scores:
        check_episode(state, query, Classes if self.attention else Fitted)
        if not self.attention:
            return Scores(without_absent(self._match_unaligned(state, query), state.present), {})
        keys, values, real = state
        relation = jnp.einsum("qpc,njc->qpnj", query.query, keys)  # Eq. 1
        partner, kept = self._sparse_mask(relation, real)  # Eq. 2 to 4
        rate = 0.0 if training is None else self.attention_dropout
        if self.matching == "patch" and not rate:
            logits = patch_matching(query.value, query.to_unit, values, relation, kept, real)
        else:
            attention = sparse_attention(relation, kept, real)
            if training is not None and rate:
                stays = jax.random.bernoulli(training.key, 1 - rate, attention.shape)
                attention *= stays / (1 - rate)
            similarity = aligned_cosine(query.value, query.to_unit, values, attention)
            logits = MATCHINGS[self.matching](similarity)
        return Scores(without_absent(logits.T, real.any(1)), {"kept": kept, "partner": partner})

    def recruit(self, support: Support, unlabeled: Array) -> Support:
        """Section 5.4. A support patch recruits at most one patch, so twice the slots suffice."""
        recruits, joined = mutual_recruits(support, unlabeled)
        tokens = lax.collapse(unlabeled, 0, 2)[recruits]
        return Support(
            jnp.concatenate([support.tokens, tokens], 1), jnp.concatenate([support.mask, joined], 1)
        )

    @classmethod
    def untrained_options(cls, channels: int) -> dict[str, Any]:
        return {"near_identity": True, "key_width": channels}

    @classmethod
    def from_torch(cls, state: dict[str, Any]) -> tuple[dict[str, Any], Variables]:
        keys = {f"w_{name}": f"query.{name}_head.weight" for name in ("query", "key", "value")}
        if not state.keys() >= set(keys.values()):
            return {}, {}
        params = {ours: state.pop(theirs)[:, :, 0, 0].T for ours, theirs in keys.items()}
        channels, width = params["w_key"].shape
        on_resnet = channels > 64
        options = {
            "head.key_width": width,
            "head.mask_rule": "best_claim" if on_resnet else "mutual",
            "features.grids": (4, 2) if on_resnet else (3, 2),
        }
        return options, {"params": params}

    @property
    def usable_untrained(self) -> bool:
        return self.near_identity

    @property
    def drawn_as(self) -> Figure | None:
        return Figure.PATCHES if self.attention else None

    def _sparse_mask(self, relation: Array, real: Array) -> tuple[Array, Array]:
        """Each query patch's nearest patch among all classes' [Q, P], and whether it is kept."""
        relation = jnp.where(real, lax.stop_gradient(relation), -jnp.inf)
        return jax.vmap(MASK_RULES[self.mask_rule])(lax.collapse(relation, 2))

    def _match_unaligned(self, support: Support, query: Array) -> Array:
        query = ops.normalize(query)
        if self.matching == "cosine":
            return jnp.einsum("qpc,npc->qn", query, ops.normalize(ops.class_maps(support)))
        similarity = jnp.einsum("qpc,njc->qpnj", query, ops.normalize(_patches(*support)))
        return ops.largest(jnp.where(lax.collapse(support.mask, 1), similarity, -1), -1).sum(1)


def sparse_attention(relation: Array, kept: Array, real: Array) -> Array:
    """Eq. 5: [Q, P, N, J] -> [N, Q, P, J].

    The mask multiplies the logits, so a dropped patch attends to its class evenly.
    """
    return ops.masked_softmax(jnp.moveaxis(relation, 2, 0) * kept[..., None], real[:, None, None])


def aligned_cosine(query_v: Array, to_unit: Array, support_v: Array, attention: Array) -> Array:
    """Eq. 6 and 7: cosines [N, Q, P, P] of the query's values with the aligned prototypes.

    Those are attention x values, [N, Q, P, C], and are not built while a class has fewer patches
    than channels: v . (a V) = (v V^T) . a, and |a V|^2 = a (V V^T) a^T.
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
    return dots * ops.inverse_norm(squared)[:, :, None] * to_unit[..., None]


def dense_matching(
    query_v: Array, to_unit: Array, support_v: Array, relation: Array, kept: Array, real: Array
) -> Array:
    """Eq. 5 to 8: logits [N, Q]."""
    attention = sparse_attention(relation, kept, real)
    return MATCHINGS["patch"](aligned_cosine(query_v, to_unit, support_v, attention))


def sparse_matching(
    query_v: Array, to_unit: Array, support_v: Array, relation: Array, kept: Array, real: Array
) -> Array:
    """The same, at a cost that follows the number of patches kept.

    All dropped patches have the same prototype, their class's mean value. Only the kept ones are
    gathered and aligned, a block at a time.
    """
    mean = ops.normalize(support_v.sum(1))  # its padding is zero
    best = jnp.where(kept.all(1)[:, None, None], -jnp.inf, query_v @ mean.T)  # [Q, P, N]
    size = min(max(math.ceil(BLOCK_SHARE * len(kept)), LEAST_BLOCK), kept.size)
    # The first patch pads the last block. Kept or dropped, its prototype is in the maximum anyway.
    owners, patches = jnp.nonzero(kept, size=math.ceil(kept.size / size) * size, fill_value=0)

    def align_block(number: Array, best: Array) -> Array:
        owner, patch = (lax.dynamic_slice_in_dim(x, number * size, size) for x in (owners, patches))
        attention = sparse_attention(relation[None, owner, patch], kept[None, owner, patch], real)
        aligned = ops.normalize(jnp.einsum("nbj,njc->nbc", attention[:, 0], support_v))
        return best.at[owner].max(jnp.einsum("bic,nbc->bin", query_v[owner], aligned))

    best = lax.fori_loop(0, -(-kept.sum() // size), align_block, best)
    return jnp.einsum("qin,qi->nq", best, to_unit)


@jax.custom_jvp
def patch_matching(*arguments: Array) -> Array:
    """The faster of the two for this mask."""
    *_, kept, _ = arguments
    sparse = _mean_over_episodes(kept.mean()) < MOST_KEPT_IF_SPARSE
    return lax.cond(sparse, sparse_matching, dense_matching, *arguments)


@patch_matching.defjvp
def _all_patches_at_once(primals: Any, tangents: Any) -> Any:
    """A loop of unknown length has no reverse derivative, so training aligns every patch."""
    return jax.jvp(dense_matching, primals, tangents)


@jax.custom_batching.custom_vmap
def _mean_over_episodes(x: Array) -> Array:
    """Under vmap, a `cond` takes both branches unless all the episodes share its condition."""
    return x


_mean_over_episodes.def_vmap(lambda size, mapped, x: (_mean_over_episodes(x.mean(0)), False))


def mutual_recruits(support: Support, unlabeled: Array) -> tuple[Array, Array]:
    """Each support patch's nearest unlabelled patch [N, S, P], and whether that is mutual."""
    channels = unlabeled.shape[-1]
    similarity = ops.cosine(support.tokens.reshape(-1, channels), unlabeled.reshape(-1, channels))
    similarity = jnp.where(support.mask.reshape(-1, 1), similarity, -jnp.inf)
    nearest, mutual = ops.mutual_neighbours(lax.stop_gradient(similarity))
    return nearest.reshape(support.mask.shape), mutual.reshape(support.mask.shape) & support.mask


def _patches(tokens: Array, mask: Array) -> Array:
    """[N, S, P, C] -> [N, J, C], with zeros in the padding."""
    return lax.collapse(jnp.where(mask[..., None], tokens, 0), 1, 3)


def _identity(key: Array, shape: tuple[int, int]) -> Array:
    return jnp.eye(*shape)
