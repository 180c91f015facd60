"""SimpleShot (Wang et al., 2019): prototypes of centred unit vectors."""

from jax import Array

from fsl_jax import ops
from fsl_jax.heads.base import CentredHead, check_episode
from fsl_jax.types import Scores, Support, Training


class SimpleShot(CentredHead):
    scale: float = 10.0

    def __call__(self, support: Support, query: Array, training: Training | None = None) -> Scores:
        check_episode(support, query)
        return Scores(self.scale * ops.cosine(query[:, 0], ops.prototypes(support)), {})
