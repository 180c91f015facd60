"""FEAT (Ye et al., 2020): self-attention adapts the prototypes to each other."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fsl_jax import ops
from fsl_jax.heads.base import VectorHead, check_episode, cross_entropy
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


class FEAT(VectorHead):
    temperature: float = 64.0  # divides the squared distances
    contrastive_weight: float = 0.1
    dropout: float = 0.5

    def setup(self) -> None:
        self.adapt = SetAttention(self.dropout)

    def __call__(self, support: Support, query: Array, training: Training | None = None) -> Scores:
        check_episode(support, query)
        key = None if training is None else training.key
        prototypes = self.adapt(ops.prototypes(support), jnp.array(True), key)
        return Scores(-ops.squared_distance(query[:, 0], prototypes) / self.temperature, {})

    def loss(
        self, support: Support, query: Array, labels: Array, training: Training
    ) -> tuple[Array, Scores]:
        """Adds the contrastive term: an image is nearest to its own class, adapted on its own."""
        scores = self(support, query, training)
        vectors, members, _ = ops.examples(support)
        vectors = jnp.concatenate([vectors, query[:, 0]])
        members = jnp.concatenate([members, nn.one_hot(labels, members.shape[1])])  # [M, N]
        adapted = self.adapt(vectors, members @ members.T > 0, jax.random.fold_in(training.key, 1))
        centres = members.T @ adapted / members.sum(0)[:, None]
        log_p = nn.log_softmax(-ops.squared_distance(vectors, centres) / self.temperature)
        contrastive = -jnp.sum(members * log_p) / members.sum()
        return cross_entropy(scores.logits, labels) + self.contrastive_weight * contrastive, scores
