"""ANIL (Raghu et al., 2020): MAML whose inner loop moves the last layer only."""

from typing import Any, NamedTuple

from jax import Array

from fsl_jax import ops
from fsl_jax.heads.base import (
    MaybeUnitHead,
    Vectors,
    check_episode,
    support_cross_entropy,
    without_absent,
)
from fsl_jax.heads.linear import Linear
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training


class Trained(NamedTuple):
    classifier: Linear
    present: Array  # [N]


class ANIL(MaybeUnitHead):
    steps: int = option(5, 1, 100_000)
    learning_rate: float = option(0.1)
    first_order: bool = False

    def fit(self, support: Support) -> Trained:
        plain = Support(support.tokens.vectors, support.mask)
        return Trained(
            last_layer(plain, self.steps, self.learning_rate, self.first_order), support.present
        )

    def __call__(self, state: Trained, query: Vectors, training: Training | None = None) -> Scores:
        check_episode(state, query, Trained)
        return Scores(without_absent(state.classifier(query.vectors[:, 0]), state.present), {})

    @classmethod
    def untrained_options(cls, channels: int) -> dict[str, Any]:
        return {"unit": True, "steps": 30, "learning_rate": 3.0}


def last_layer(support: Support, steps: int, rate: float, first_order: bool = False) -> Linear:
    """A linear classifier after some steps of gradient descent on the support."""
    vectors, _, _ = ops.examples(support)

    def loss(classifier: Linear) -> Array:
        return support_cross_entropy(classifier(vectors), support)

    start = Linear.zeros(len(support.mask), vectors.shape[1])
    return ops.descend(loss, start, steps, rate, first_order)
