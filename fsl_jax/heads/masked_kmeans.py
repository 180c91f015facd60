"""Masked soft k-means (Ren et al., 2018): unlabelled images far from a class count for less."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.protonet import ProtoNet
from fsl_jax.types import Support

SMALL = nn.initializers.truncated_normal(0.01)


class MaskedKMeans(ProtoNet):
    @nn.compact
    def memberships(self, unlabeled: Array, support: Support) -> Array:
        """Eq. 7 to 9: a small network sets each class's soft threshold on the distances."""
        ends = unlabeled, ops.prototypes(support)
        distance = ops.squared_distance(
            *(map(ops.normalize, ends) if self.metric == "cosine" else ends)
        )
        distance /= jnp.maximum(distance.mean(0), 1e-12)
        hidden = nn.Dense(20, kernel_init=SMALL, name="hidden")(_statistics(distance))
        threshold, slope = jnp.exp(nn.Dense(2, kernel_init=SMALL, name="out")(nn.tanh(hidden))).T
        return super().memberships(unlabeled, support) * nn.sigmoid(slope * (threshold - distance))

    @property
    def usable_untrained(self) -> bool:
        return True


def _statistics(distance: Array) -> Array:
    """[U, N] -> each class's least, greatest, variance, skew and excess kurtosis: [N, 5]."""
    distance = lax.stop_gradient(distance)
    variance = distance.var(0)
    standard = (distance - distance.mean(0)) * ops.inverse_norm(variance)
    moments = variance, (standard**3).mean(0), (standard**4).mean(0) - 3
    return jnp.stack([distance.min(0), distance.max(0), *moments], 1)
