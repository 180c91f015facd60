"""CovaMNet (Li et al., 2019): how well a query's descriptors fit each class's covariance."""

from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.base import Head, check_episode, without_absent
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training


class Covariances(NamedTuple):
    roots: Array  # [N, J, C]; a class's covariance is its root^T root
    present: Array  # [N]


class CovaMNet(Head):
    feature_kinds: ClassVar[tuple[str, ...]] = ("map", "pyramid")

    scale: float = option(1.0)
    dropout: float = option(0.5, most=0.9)
    centre: bool = True  # False takes second moments, in which the mean descriptor still counts
    unit: bool = False  # scale each descriptor to unit length first

    def fit(self, support: Support) -> Covariances:
        descriptors, real = self._descriptors(support.tokens), lax.collapse(support.mask, 1)
        descriptors = lax.collapse(descriptors, 1, 3)
        if self.centre:
            descriptors -= ops.masked_mean(descriptors, real, 1)[:, None]
        weights = real * lax.rsqrt(jnp.maximum(real.sum(1, keepdims=True) - self.centre, 1.0))
        return Covariances(descriptors * weights[..., None], support.present)

    @nn.compact
    def __call__(
        self, state: Covariances, query: Array, training: Training | None = None
    ) -> Scores:
        check_episode(state, query, Covariances)
        query = self._descriptors(query)
        query -= self.centre * query.mean(1, keepdims=True)
        similarity = _quadratic_forms(query, state.roots)
        key = None if training is None else training.key
        dropped = nn.Dropout(self.dropout)(similarity, deterministic=key is None, rng=key)
        weights = self.param("weights", nn.initializers.ones, query.shape[1:2])
        logits = self.scale * jnp.einsum("qpn,p->qn", dropped, weights / len(weights))
        return Scores(without_absent(logits, state.present), {"similarity": similarity.mT})

    @nn.nowrap
    def _descriptors(self, tokens: Array) -> Array:
        return ops.normalize(tokens) if self.unit else tokens


def _quadratic_forms(query: Array, roots: Array) -> Array:
    """q^T Sigma q as [Q, P, N]. Sigma [C, C] is built only where it is smaller than its root."""
    if roots.shape[1] <= roots.shape[2]:
        return jnp.square(jnp.einsum("qpc,njc->qpnj", query, roots)).sum(-1)
    return jnp.sum(jnp.einsum("qpc,ndc->qpnd", query, roots.mT @ roots) * query[:, :, None], -1)
