"""What every backbone is."""

from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fsl_jax.types import Features, Training


class Backbone(nn.Module):
    """Normalised images [B, H, W, 3] -> float32 features. `dtype` is that of the arithmetic."""

    published: ClassVar[bool] = False  # its weights come from large photos

    dtype: Any = jnp.float32
    remat: bool = False  # recompute each block in the backward pass, to save memory

    def __call__(self, images: Array, training: Training | None = None) -> Features:
        raise NotImplementedError

    @property
    def least_size(self) -> int:
        """The smallest side of an image that leaves a map."""
        return 1

    @nn.nowrap
    def rematerialised(self, block: Any) -> Any:
        return nn.remat(block) if self.remat else block


def average_pooled(feature_map: Array) -> Features:
    feature_map = feature_map.astype(jnp.float32)
    return Features(feature_map, feature_map.mean((1, 2)))
