"""LEO (Rusu et al., 2019): gradient descent on latent codes, which decode to a classifier."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.base import (
    MaybeUnitHead,
    Vectors,
    check_episode,
    cross_entropy,
    support_cross_entropy,
    without_absent,
)
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training

EXAMPLES_AT_ONCE = 64  # in the relation network, which pairs each with all the others
MOST_LOG_DEVIATION = 2.0  # a large inner step would otherwise overflow it


class Decoded(NamedTuple):
    weights: Array  # [N, C]
    penalty: Array  # the terms of the loss that concern the codes
    support: Support  # training decodes it again, with noise


class LEO(MaybeUnitHead):
    latents: int = option(64, 1, 65_536)
    steps: int = option(5, 0, 1000)
    learning_rate: float = option(1.0)  # in the latent space. Both rates are then learned.
    fine_steps: int = option(5, 0, 1000)
    fine_learning_rate: float = option(0.001)
    scale: float = option(1.0)  # of the features
    dropout: float = option(0.5, most=0.9)
    kl_weight: float = option(1e-3)
    encoder_weight: float = option(1e-9)
    orthogonality_weight: float = option(1e-3)

    @nn.compact
    def fit(self, support: Support, key: Array | None = None) -> Decoded:
        """With a `key`, as in training, the codes and weights are drawn and features dropped."""
        x, labels, real = ops.examples(Support(support.tokens.vectors, support.mask))
        channels, classes = x.shape[1], support.present.sum()
        keys: Any = [None] * 3 if key is None else jax.random.split(key, 3)
        x, glorot = self._dropped(x, keys[0]), nn.initializers.glorot_uniform()
        encoder = self.param("encoder", glorot, (channels, self.latents))
        relation = [self.param(f"relation{i}", glorot, (2 * self.latents,) * 2) for i in range(3)]
        decoder = self.param("decoder", glorot, (self.latents, 2 * channels))
        rates = [
            rate * self.param(name, nn.initializers.ones, (size,))
            for name, rate, size in (
                ("latent_rates", self.learning_rate, self.latents),
                ("fine_rates", self.fine_learning_rate, channels),
            )
        ]

        def inner_loss(weights: Array) -> Array:
            return classes * support_cross_entropy(x @ weights.T, support)

        def decode(codes: Array) -> Array:  # Eq. 4
            return _drawn(codes @ decoder, keys[2], jnp.sqrt(2 / (channels + classes)))[0]

        shares = (labels / jnp.maximum(labels.sum(0), 1)).T
        start, kl = _drawn(shares @ _related(x @ encoder, real, relation), keys[1])  # Eq. 3
        codes = ops.descend(lambda z: inner_loss(decode(z)), start, self.steps, rates[0])
        weights = ops.descend(inner_loss, decode(codes), self.fine_steps, rates[1])

        of_codes = (
            self.kl_weight * kl + self.encoder_weight * (lax.stop_gradient(codes) - start) ** 2
        )
        correlations = ops.cosine(decoder, decoder) - jnp.eye(self.latents)
        penalty = ops.masked_mean(of_codes, support.present, 0).mean()  # Eq. 6 and 7
        return Decoded(
            weights, penalty + self.orthogonality_weight * jnp.mean(correlations**2), support
        )

    def __call__(self, state: Decoded, query: Vectors, training: Training | None = None) -> Scores:
        check_episode(state, query, Decoded)
        logits = self._dropped(query.vectors[:, 0], training and training.key) @ state.weights.T
        return Scores(without_absent(logits, state.support.present), {})

    def loss(
        self, state: Decoded, query: Vectors, labels: Array, training: Training
    ) -> tuple[Array, Scores]:
        state = self.fit(state.support, jax.random.fold_in(training.key, 1))
        scores = self(state, query, training)
        return cross_entropy(scores.logits, labels) + state.penalty, scores

    @nn.nowrap
    def _dropped(self, x: Array, key: Any) -> Array:
        stays = (
            1.0
            if key is None
            else jax.random.bernoulli(key, 1 - self.dropout, x.shape) / (1 - self.dropout)
        )
        return self.scale * x * stays


def _related(codes: Array, real: Array, kernels: list[Array]) -> Array:
    """[M, L] -> [M, 2L]: the relation network's mean over each example's pairs."""
    own, others = (codes @ half for half in jnp.split(kernels[0], 2))

    def of_example(first: Array) -> Array:
        return ops.masked_mean(nn.relu(nn.relu(first + others) @ kernels[1]), real, 0)

    return lax.map(of_example, own, batch_size=EXAMPLES_AT_ONCE) @ kernels[2]


def _drawn(moments: Array, key: Array | None, spread: Array | float = 0.0) -> tuple[Array, Array]:
    """A Gaussian's sample, and its log-density less a unit Gaussian's. Without a key, its mean."""
    mean, raw = jnp.split(moments, 2, -1)
    if key is None:
        return mean, jnp.zeros_like(mean)
    deviation, noise = (
        jnp.maximum(jnp.expm1(raw.clip(max=MOST_LOG_DEVIATION)) + spread, 1e-10),
        jax.random.normal(key, mean.shape),
    )
    sample = mean + deviation * noise
    return sample, (sample**2 - noise**2) / 2 - jnp.log(deviation)
