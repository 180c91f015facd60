"""The contract of a backbone.

Any Flax module is a backbone if `module(images, training)` takes normalised images [B, H, W, 3] and
returns a map [B, h, w, C]. `training` is None at inference. It may also have the members of
`Backbone`, on which those of this package are built.
"""

import dataclasses
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fsl_jax.errors import check_choice
from fsl_jax.types import Features, Training


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How pixels must be treated before a backbone sees them.

    Attributes:
        mean: Subtracted from the red, green and blue values, once they run from 0 to 1.
        std: What they are then divided by.
        size: The side that the network was made for. 0 leaves it to the recipe.
        filter: What enlarges a small image: `bilinear`, or `lanczos`, which suits weights that
            were trained on large photos.
    """

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    size: int = 0
    filter: str = "bilinear"

    def __post_init__(self) -> None:
        check_choice("filter", self.filter, ("bilinear", "lanczos"))


BLOCKS = 4
LARGE_PHOTOS = Preprocessing(size=224, filter="lanczos")


class Backbone(nn.Module):
    """Normalised images [B, H, W, 3] -> a map [B, h, w, C], or `Features` with a vector too.

    Attributes:
        dtype: What the operands of its products are rounded to. The option `precision` sets it.
        remat: Recompute each block in the backward pass, to save memory.
        preprocessing: What it expects of its images.
    """

    dtype: Any = jnp.float32
    remat: bool = False
    preprocessing: Preprocessing = Preprocessing()

    def __call__(self, images: Array, training: Training | None = None) -> Array | Features:
        raise NotImplementedError

    @property
    def least_size(self) -> int:
        """The smallest side of an image that leaves a map."""
        return 1

    @nn.nowrap
    def rematerialised(self, block: Any) -> Any:
        return nn.remat(block) if self.remat else block


class FourBlocks(Backbone):
    """A backbone of which some blocks can run alone, so that a learner's first ones are cached."""

    strided: ClassVar[bool] = True  # whether it has convolutions with a stride

    @nn.compact
    def __call__(
        self, images: Array, training: Training | None = None, blocks: range = range(BLOCKS)
    ) -> Any:
        x = images
        for i in blocks:
            x = self.block(i, x, training)
        return x

    @nn.nowrap
    def block(self, i: int, x: Array, training: Training | None) -> Any:
        raise NotImplementedError


def preprocessing_of(backbone: Any) -> Preprocessing:
    """The preprocessing that a module or its class states, or else ImageNet's."""
    return getattr(backbone, "preprocessing", Preprocessing())
