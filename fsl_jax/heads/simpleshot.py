"""SimpleShot (Wang et al., 2019): prototypes of centred unit vectors."""

from typing import NamedTuple

from jax import Array

from fsl_jax import ops
from fsl_jax.heads.base import CentredHead, Fitted, check_episode, without_absent
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training


class Centred(NamedTuple):
    vectors: Array  # [..., 1, C]


class SimpleShot(CentredHead):
    scale: float = option(10.0)

    def prepare(self, tokens: Array) -> Centred:
        return Centred(super().prepare(tokens))

    def __call__(self, state: Fitted, query: Centred, training: Training | None = None) -> Scores:
        check_episode(state, query)
        prototypes = ops.prototypes(Support(state.tokens.vectors, state.mask))
        logits = self.scale * ops.cosine(query.vectors[:, 0], prototypes)
        return Scores(without_absent(logits, state.present), {})
