"""Several published networks as one backbone."""

import jax
import jax.numpy as jnp
from jax import Array

from fsl_jax import ops
from fsl_jax.backbones.base import Backbone
from fsl_jax.types import Features, Training


class Joined(Backbone):
    """Takes pixels from 0 to 1, and joins its parts' unit vectors. The map has the last's grid."""

    parts: tuple[Backbone, ...] = ()

    def __call__(self, images: Array, training: Training | None = None) -> Features:
        each = []
        for part in self.parts:
            mean, std = jnp.array(part.preprocessing.mean), jnp.array(part.preprocessing.std)
            found = part((images - mean) / std, training)
            each.append(
                found if isinstance(found, Features) else Features(found, found.mean((1, 2)))
            )
        grid = each[-1].map.shape[:3]
        maps = [jax.image.resize(own.map, (*grid, own.map.shape[3]), "linear") for own in each]
        return Features(_joined(maps), _joined([own.vector for own in each]))

    @property
    def least_size(self) -> int:
        return max(part.least_size for part in self.parts)


def _joined(parts: list[Array]) -> Array:
    return jnp.concatenate([ops.normalize(part.astype(jnp.float32)) for part in parts], -1)
