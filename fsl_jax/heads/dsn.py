"""DSN (Simon et al., 2020): the distance to the affine subspace through a class's examples."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.base import MaybeUnitHead, Vectors, check_episode, cross_entropy, without_absent
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training

FLAT = 1e-5  # of a class's squared norm: a direction with less spread than this is none


class Subspaces(NamedTuple):
    """The projection onto class n's directions is basis[n]^T dual[n]."""

    means: Array  # [N, C]
    basis: Array  # [N, D, C]
    dual: Array  # [N, D, C]
    present: Array  # [N]


class DSN(MaybeUnitHead):
    dimensions: int = option(4, 1, 1000)  # at most; K examples span K - 1
    scale: float = option(1.0)
    separation_weight: float = option(0.03)  # the paper's lambda
    distractor_class: bool = False  # at the origin, for unlabelled images of none of the classes

    def fit(self, support: Support) -> Subspaces:
        vectors, real = support.tokens.vectors[:, :, 0], support.mask[..., 0]
        means = ops.masked_mean(vectors, real, 1)
        basis = jnp.where(real[..., None], vectors - means[:, None], 0)
        if basis.shape[1] - 1 > self.dimensions:
            # The principal mixtures of the examples. Their own gradient would be infinite at ties.
            mixtures = jnp.linalg.eigh(lax.stop_gradient(basis @ basis.mT))[1]
            basis = mixtures[..., -self.dimensions :].mT @ basis
        size = jnp.sum(means * means, 1) + jnp.sum(basis * basis, (1, 2))
        dual = ops.ridge_inverse(basis @ basis.mT, FLAT * lax.stop_gradient(size) + 1e-12) @ basis
        return Subspaces(means, basis, dual, support.present)

    def __call__(
        self, state: Subspaces, query: Vectors, training: Training | None = None
    ) -> Scores:
        check_episode(state, query, Subspaces)
        vectors = query.vectors[:, 0]
        along_basis, along_dual = (
            jnp.einsum("qc,ndc->qnd", vectors, x) - jnp.einsum("nc,ndc->nd", state.means, x)
            for x in (state.basis, state.dual)
        )
        distance = ops.squared_distance(vectors, state.means) - (along_basis * along_dual).sum(-1)
        return Scores(without_absent(-self.scale * distance, state.present), {})

    def loss(
        self, state: Subspaces, query: Vectors, labels: Array, training: Training
    ) -> tuple[Array, Scores]:
        """Adds |P_i^T P_j|^2 of every two classes' orthonormal bases, which turns them apart."""
        scores = self(state, query, training)
        products = jnp.einsum("idc,jec->idje", state.dual, state.basis)
        overlaps = jnp.einsum("idje,jeid->ij", products, products)
        separation = overlaps.sum(where=~jnp.eye(len(overlaps), dtype=bool))
        return cross_entropy(scores.logits, labels) + self.separation_weight * separation, scores

    def recruit(self, support: Support, unlabeled: Array) -> Support:
        """Mean refinement: each subspace moves to the mean of its examples and soft members."""
        real = support.mask.any(-1)
        vectors = self.prepare(ops.masked_mean(support.tokens, support.mask, 2)[:, :, None]).vectors
        means, others = ops.masked_mean(vectors[:, :, 0], real, 1), self.prepare(unlabeled).vectors
        centres = jnp.concatenate([means, jnp.zeros_like(means[:1])])
        logits = -self.scale * ops.squared_distance(others[:, 0], centres)
        members = nn.softmax(logits, where=jnp.append(support.present, self.distractor_class))
        members = members[:, :-1].T  # [N, U]
        shift = members @ others[:, 0] - members.sum(1, keepdims=True) * means
        shift /= jnp.maximum(real.sum(1) + members.sum(1), 1)[:, None]
        return Support(vectors + shift[:, None, None], real[..., None])

    @classmethod
    def untrained_options(cls, channels: int) -> dict[str, Any]:
        return {"unit": True, "scale": 10.0}
