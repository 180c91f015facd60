"""Heads, backbones, loss terms and augmentations as users write them."""

import dataclasses
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from fsl_jax import ops
from fsl_jax.backbones import Backbone, Preprocessing
from fsl_jax.heads.base import Head, VectorHead, check_episode
from fsl_jax.layers import BatchNorm
from fsl_jax.options import option
from fsl_jax.training.terms import Term
from fsl_jax.types import Scores


class Spread(Head):
    """Prepares a dictionary, fits a tuple, has parameters in each step, and masks no class."""

    scale: float = 10
    kernel_size: int = 3

    @nn.compact
    def prepare(self, tokens):
        tokens = nn.Dense(8, name="project")(tokens)
        return {"energy": (tokens**2).mean(-1), "tokens": tokens}

    @nn.compact
    def fit(self, support):
        gain = self.param("gain", nn.initializers.ones, (8,))
        energy = ops.masked_mean(support.tokens["energy"][..., None], support.mask, (1, 2))
        return gain * ops.masked_mean(support.tokens["tokens"], support.mask, (1, 2)), energy

    def __call__(self, state, query, training=None):
        check_episode(state, query)
        similarity = ops.cosine(query["tokens"].mean(1), state[0])
        gap = query["energy"].mean(1, keepdims=True) - state[1].T
        return Scores(self.scale * similarity - 0.1 * gap**2, {})


class Dropping(Head):
    """Written with Flax's own layers, and with none of `prepare`, `fit` and `check_episode`."""

    scale: float = 10
    rate: float = 0.5

    @nn.compact
    def __call__(self, support, query, training=None):
        assert query.shape[1] > 1, "a Head gets positions"
        query = nn.BatchNorm(use_running_average=training is None)(query)
        query = nn.Dropout(self.rate, deterministic=training is None)(query)
        return Scores(self.scale * ops.cosine(query.mean(1), ops.prototypes(support)), {})


class Auxiliary(VectorHead):
    """Has parameters only if `hidden` is set, and only its loss uses them."""

    hidden: int = 0
    mode: str = option("any text")

    def __call__(self, support, query, training=None):
        return Scores(ops.cosine(query[:, 0], ops.prototypes(support)), {})

    @nn.compact
    def loss(self, support, query, labels, training):
        loss, scores = super().loss(support, query, labels, training)
        return loss + (nn.Dense(self.hidden)(query) ** 2).mean() if self.hidden else loss, scores


class Unnamed(Auxiliary):
    @nn.compact
    def prepare(self, tokens):
        return nn.Dense(tokens.shape[-1])(super().prepare(tokens))


class Net(nn.Module):
    """Knows nothing of fsl_jax."""

    width: int = 8
    kernel_size: int = 3
    pools: int = 1

    @nn.compact
    def __call__(self, images, training=None):
        x = nn.Conv(self.width, (self.kernel_size,) * 2)(images)
        x = nn.relu(nn.BatchNorm(use_running_average=not training, momentum=0.9)(x))
        x = nn.Dropout(0.1, deterministic=not training)(x)
        return nn.avg_pool(x, (2**self.pools,) * 2, (2**self.pools,) * 2)


class Pixels(nn.Module):
    preprocessing: ClassVar = Preprocessing(mean=(0.5, 0.5, 0.5), std=(0.25, 0.5, 1.0), size=12)

    def __call__(self, images, training=None):
        return images


class Flat(nn.Module):
    def __call__(self, images, training=None):
        return images.mean((1, 2))


class Clashing(Net):
    architecture: str = "wide"


class Untyped(Backbone):
    preprocessing = Preprocessing(size=24)


class OneArgument(nn.Module):
    def __call__(self, images):
        return images


class Adversarial(Term):
    """Two views in one pass, a gradient of its own, BatchNorm, a counter, and a teacher's mask."""

    teacher: str = "average"

    @nn.compact
    def __call__(self, batch):
        calls = self.variable("batch_stats", "calls", jnp.zeros, (), int)
        calls.value += not self.is_initializing()
        slope = jax.grad(lambda x: batch.encode(x, update_statistics=False).sum())(batch.images)
        both = jnp.concatenate([batch.images, batch.images + jnp.sign(slope)])
        plain, attacked = jnp.split(batch.encode(both).mean(1), 2)
        return (BatchNorm()(plain, batch.training) - attacked) ** 2

    def transform(self, batch):
        return batch.images + batch.teacher.encode(batch.images).mean()


class Mixed(Term):
    def __call__(self, batch):
        images, labels = batch.shuffled((batch.images, batch.labels))
        logits = batch.classify(batch.encode((batch.images + images) / 2)).mean(1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


class Contrast(Term):
    """Owns parameters, and tells the teacher's second view of an image from all the others'."""

    teacher: str = "average"
    temperature: float = option(0.5, least=0.01)

    @nn.compact
    def __call__(self, batch):
        targets = batch.gather(batch.teacher.encode(batch.view(1)).mean(1))
        guess = nn.Dense(targets.shape[-1])(batch.tokens.mean(1))
        logits = ops.cosine(guess, targets) / self.temperature
        batch.record("matched", 100.0 * (logits.argmax(1) == batch.share.rows))
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.share.rows)


class Distil(Term):
    def __call__(self, batch):
        targets = jax.nn.softmax(batch.teacher.classify(batch.teacher.encode(batch.images)))
        return optax.softmax_cross_entropy(batch.classify(batch.tokens), targets)


class Misshapen(Term):
    def __call__(self, batch):
        return batch.tokens[0, 0, :3]


@dataclasses.dataclass(frozen=True)
class Noise:
    spread: float = 20

    def __call__(self, image, key):
        return image + self.spread * jax.random.normal(key, image.shape)


def blank(image, key):
    return jnp.zeros_like(image)
