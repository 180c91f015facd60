"""TPN (Liu et al., 2019): labels spread over a learned graph of the support and the queries."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import linalg

from fsl_jax import ops
from fsl_jax.heads.base import Fitted, MaybeUnitHead, Vectors, check_episode, without_absent
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training


class TPN(MaybeUnitHead):
    transductive: ClassVar[bool] = True

    neighbours: int = option(20, 1, 100_000)
    alpha: float = option(0.99, most=0.999)  # how far a label spreads
    sigma: float = option(1.0, least=1e-6)  # every image's length scale, at the start
    scale: float = option(1.0)

    def setup(self) -> None:
        self.hidden, self.log_sigma = nn.Dense(8), nn.Dense(1, kernel_init=nn.initializers.zeros)

    def __call__(self, state: Fitted, query: Vectors, training: Training | None = None) -> Scores:
        return Scores(self._propagated(state, query)[-len(query.vectors) :], {})

    def loss(
        self, state: Fitted, query: Vectors, labels: Array, training: Training
    ) -> tuple[Array, Scores]:
        """Eq. 6 counts the support's own nodes too."""
        logits = self._propagated(state, query)
        _, known, _ = ops.examples(Support(state.tokens.vectors, state.mask))
        targets = jnp.concatenate([known, nn.one_hot(labels, known.shape[1])])
        loss = -jnp.sum(targets * nn.log_softmax(logits)) / targets.sum()
        return loss, Scores(logits[len(known) :], {})

    @property
    def trainable(self) -> bool:
        return True

    def _propagated(self, state: Fitted, query: Vectors) -> Array:
        """The logits of all M nodes, the support's first: [M, N]."""
        check_episode(state, query)
        vectors, labels, real = ops.examples(Support(state.tokens.vectors, state.mask))
        x, queries = jnp.concatenate([vectors, query.vectors[:, 0]]), (0, len(query.vectors))
        labels, real = jnp.pad(labels, (queries, (0, 0))), jnp.pad(real, queries, constant_values=1)
        x /= self.sigma * jnp.exp(self.log_sigma(nn.relu(self.hidden(x))))
        distance = ops.squared_distance(x, x) / (1 if self.unit else x.shape[1])  # Eq. 2
        ranked = jnp.where(real, -lax.stop_gradient(distance), -jnp.inf)
        near = ranked >= lax.top_k(ranked, min(self.neighbours, len(x)))[0][:, -1:]
        graph = jnp.where((near | near.T) & real & real[:, None], jnp.exp(-distance / 2), 0)
        to_unit = ops.inverse_norm(graph.sum(0))
        spreading = jnp.eye(len(x)) - self.alpha * to_unit[:, None] * graph * to_unit
        scores = linalg.solve(spreading, labels, assume_a="pos")  # Eq. 4
        return without_absent(self.scale * scores, state.present)
