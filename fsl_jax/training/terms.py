"""Loss terms: their contract, and those that come with fsl_jax."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from fsl_jax.data.augment import quarter_turns
from fsl_jax.options import option
from fsl_jax.training.batch import Batch, EpisodeBatch

AVERAGE = "average"  # as a `teacher`
FORMER = "former generation"


class Term(nn.Module):
    """One term of a stage's loss. Its fields are its options, and its parameters are trained.

    Attributes:
        weight: Its factor in the sum. With 0 it is left out.
        teacher: What `batch.teacher` is: `average` for the stage's moving average of the weights,
            or the directory of a finished run.
    """

    has_variables: ClassVar[bool] = True  # False skips `init`, which traces the model again

    weight: float = option(1.0)
    teacher: str = ""

    def __call__(self, batch: Any) -> Array:
        """A `Batch` -> the loss of each image [B], or one number."""
        raise NotImplementedError

    @nn.nowrap
    def transform(self, batch: Batch) -> Array:
        """What `batch.images` becomes, for all the terms. It has no access to parameters."""
        return batch.images


class GlobalLoss(Term):
    """Cross-entropy among all the training classes, at each position of each image."""

    has_variables: ClassVar[bool] = False

    smoothing: float = 0.0

    def __call__(self, batch: Batch) -> Array:
        logits = batch.classify(batch.tokens)
        batch.record("accuracy", 100.0 * (logits.mean(1).argmax(-1) == batch.labels))
        return _smoothed_cross_entropy(logits, batch.labels, self.smoothing)


class RotationLoss(Term):
    """Turn the images by right angles, and tell by how many (Gidaris et al., 2019)."""

    @nn.compact
    def __call__(self, batch: Batch) -> Array:
        vectors = batch.tokens.mean(1)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (vectors.shape[-1], 4))
        logits = vectors @ kernel + self.param("bias", nn.initializers.zeros, (4,))
        return optax.softmax_cross_entropy_with_integer_labels(logits, _turns(batch))

    @nn.nowrap
    def transform(self, batch: Batch) -> Array:
        return jax.vmap(quarter_turns)(batch.images, _turns(batch))


class JointLoss(RotationLoss):
    """Each class in each of four turns is a class of its own (Lee et al., 2020), at each position.

    Unlike with two separate losses, no capacity goes into recognising a class whichever way up.
    """

    smoothing: float = 0.0

    @nn.compact
    def __call__(self, batch: Batch) -> Array:
        upright = batch.classify(batch.tokens)
        classes = upright.shape[-1]
        logits = jnp.concatenate([upright, nn.Dense(3 * classes, name="turned")(batch.tokens)], -1)
        targets = _turns(batch) * classes + batch.labels
        batch.record("accuracy", 100.0 * (logits.mean(1).argmax(-1) == targets))
        return _smoothed_cross_entropy(logits, targets, self.smoothing)


class DistillationLoss(Term):
    """The divergence from a teacher's softened class probabilities (Hinton et al., 2015)."""

    has_variables: ClassVar[bool] = False

    temperature: float = 4.0

    def __call__(self, batch: Batch) -> Array:
        theirs = batch.teacher.classify(batch.teacher.encode(batch.images)) / self.temperature
        own = nn.log_softmax(batch.classify(batch.tokens) / self.temperature)
        return self.temperature**2 * optax.kl_divergence(own, nn.softmax(theirs)).mean(1)


class MetricLoss(Term):
    """The head's own loss on each episode."""

    has_variables: ClassVar[bool] = False

    def __call__(self, batch: EpisodeBatch) -> Array:
        return batch.episodes.share.mean(batch.episodes.loss)


class QueryGlobalLoss(GlobalLoss):
    """Eq. 6 of the CAN paper: the global loss on what the head makes of each query."""

    def __call__(self, batch: EpisodeBatch) -> Array:  # type: ignore[override]
        episodes = batch.episodes
        logits = batch.classify(episodes.global_tokens)
        losses = _smoothed_cross_entropy(logits, episodes.classes, self.smoothing)
        return episodes.share.mean(losses.mean(1))


def _smoothed_cross_entropy(logits: Array, classes: Array, smoothing: float) -> Array:
    """Logits [..., P, classes] and classes [...] -> the mean over positions [...]."""
    targets = optax.smooth_labels(jax.nn.one_hot(classes[..., None], logits.shape[-1]), smoothing)
    return optax.softmax_cross_entropy(logits, targets).mean(-1)


def _turns(batch: Batch) -> Array:
    """Half of the images stay upright, as all of the test images will be."""
    chances = jnp.array([3, 1, 1, 1]) / 6
    return jax.random.choice(batch.key, 4, (batch.share.total,), p=chances)[batch.share.rows]
