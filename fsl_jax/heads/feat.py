"""FEAT (Ye et al., 2020): self-attention adapts the prototypes to each other."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fsl_jax import ops
from fsl_jax.heads.base import VectorHead, check_episode, cross_entropy, without_absent
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training


class SetAttention(nn.Module):
    """One residual attention layer on vectors [M, C]. Vector i sees j where `sees[i, j]`."""

    dropout: float

    @nn.compact
    def __call__(self, x: Array, sees: Array, key: Array | None) -> Array:
        channels = x.shape[-1]
        q, k, v = jnp.split(nn.Dense(3 * channels, use_bias=False, name="qkv")(x), 3, -1)
        attended = ops.masked_softmax(q @ k.T / channels**0.5, sees) @ v
        # From zero, so that training starts at the pre-trained backbone's own prototypes.
        change = nn.Dense(channels, kernel_init=nn.initializers.zeros, name="out")(attended)
        change = nn.Dropout(self.dropout)(change, deterministic=key is None, rng=key)
        return nn.LayerNorm(epsilon=1e-5, name="norm")(x + change)


class Adapted(NamedTuple):
    prototypes: Array  # [N, C], after the attention
    support: Support  # training adapts it again, with dropout


class FEAT(VectorHead):
    temperature: float = option(64.0, least=1e-6)  # divides the squared distances
    contrastive_weight: float = option(0.1)
    dropout: float = option(0.5, most=0.9)

    def setup(self) -> None:
        self.adapt = SetAttention(self.dropout)

    def fit(self, support: Support, key: Array | None = None) -> Adapted:
        return Adapted(self.adapt(ops.prototypes(support), support.present, key), support)

    def __call__(self, state: Adapted, query: Array, training: Training | None = None) -> Scores:
        check_episode(state, query, Adapted)
        if training is not None:
            state = self.fit(state.support, training.key)
        logits = -ops.squared_distance(query.mean(1), state.prototypes) / self.temperature
        return Scores(without_absent(logits, state.support.present), {})

    def loss(
        self, state: Adapted, query: Array, labels: Array, training: Training
    ) -> tuple[Array, Scores]:
        """Adds the contrastive term: an image is nearest to its own class, adapted on its own."""
        scores = self(state, query, training)
        vectors, members, _ = ops.examples(state.support)
        vectors = jnp.concatenate([vectors, query[:, 0]])
        members = jnp.concatenate([members, nn.one_hot(labels, members.shape[1])])  # [M, N]
        adapted = self.adapt(vectors, members @ members.T > 0, jax.random.fold_in(training.key, 1))
        centres = members.T @ adapted / jnp.maximum(members.sum(0), 1)[:, None]
        logits = -ops.squared_distance(vectors, centres) / self.temperature
        log_p = nn.log_softmax(without_absent(logits, state.support.present))
        contrastive = -jnp.sum(members * log_p) / members.sum()
        return cross_entropy(scores.logits, labels) + self.contrastive_weight * contrastive, scores
