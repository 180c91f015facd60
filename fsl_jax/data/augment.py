"""Training augmentation and test-time corruption, on the device, written for one image.

Images are float [L, L, 3] with values from 0 to 255.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from fsl_jax.ops.resample import resample, resize, resize_matrix
from fsl_jax.options import option

LUMA = (0.299, 0.587, 0.114)
ERASED_AREA = (0.02, 0.4)
ERASED_COLOUR = (125.0, 123.0, 114.0)


@dataclasses.dataclass(frozen=True)
class Augment:
    min_area: float = option(1.0, 0.001, 1)  # a random resized crop keeps at least this share
    shift: float = option(0.0, 0, 1)  # pad with black by this share of the side, and crop back
    flip: bool = False
    jitter: float = option(0.0, 0, 1)  # brightness, contrast and saturation vary by this share
    erase: float = option(0.0, 0, 1)  # the chance that a random rectangle is erased

    def __call__(self, image: Array, key: Array, size: int) -> Array:
        """-> [size, size, 3]."""
        # One draw for everything: each call of the generator adds to the compile time.
        crop, shift, flip, jitter, erase = jax.random.uniform(key, (5, 5))
        image = image.astype(jnp.float32)
        if self.min_area < 1:
            starts, stops = _random_box(crop, (self.min_area, 1), 4 / 3, len(image)).T
            image = resample(image, *resize_matrix(starts, stops, len(image), size))
        image = resize(image, size)
        if pad := round(self.shift * size):
            top, left = jnp.int32(shift[:2] * (2 * pad + 1))
            padded = jnp.pad(image, ((pad, pad), (pad, pad), (0, 0)))
            image = jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)
        if self.flip:
            image = jnp.where(flip[0] < 0.5, image[:, ::-1], image)
        if self.jitter:
            image = _colour_jitter(image, 1 + self.jitter * (2 * jitter[:3] - 1))
        if self.erase:
            (top, bottom), (left, right) = _random_box(erase, ERASED_AREA, 1 / 0.3, size)
            at = jnp.arange(size) + 0.5
            box = ((at > top) & (at < bottom))[:, None] & (at > left) & (at < right)
            erased = box[..., None] & (erase[4] < self.erase)
            image = jnp.where(erased, jnp.array(ERASED_COLOUR), image)
        return image


def _random_box(uniform: Array, areas: tuple[float, float], aspect: float, side: int) -> Array:
    """[[top, bottom], [left, right]], from four uniform numbers."""
    area = areas[0] + uniform[0] * (areas[1] - areas[0])
    stretch = jnp.exp((uniform[1] - 0.5) * math.log(aspect))
    lengths = jnp.minimum(jnp.sqrt(area) * jnp.stack([stretch, 1 / stretch]), 1) * side
    starts = uniform[2:4] * (side - lengths)
    return jnp.stack([starts, starts + lengths], 1)


def _colour_jitter(image: Array, factors: Array) -> Array:
    brightness, contrast, saturation = factors

    def blend(image: Array, neutral: Array | float, factor: Array) -> Array:
        return jnp.clip(neutral + factor * (image - neutral), 0, 255)

    def grey(image: Array) -> Array:
        return (image * jnp.array(LUMA)).sum(-1, keepdims=True)

    image = blend(image, 0, brightness)
    image = blend(image, grey(image).mean(), contrast)
    return blend(image, grey(image), saturation)


def quarter_turns(image: Array, turns: Array) -> Array:
    """Rotate anticlockwise by a traced number of right angles, 0 to 3."""
    image = jnp.where(turns % 2 == 1, jnp.rot90(image), image)
    return jnp.where(turns >= 2, image[::-1, ::-1], image)


def _blur(image: Array, key: Array) -> Array:
    sigma = jax.random.uniform(key, minval=0.1, maxval=2.0)
    at = jnp.arange(len(image))
    weights = jax.nn.softmax(-0.5 * ((at[:, None] - at) / sigma) ** 2)
    return resample(image, weights, weights)


def _pepper(image: Array, key: Array) -> Array:
    return jnp.where(jax.random.bernoulli(key, 0.01, (*image.shape[:2], 1)), 0, image)


def _brightness(image: Array, key: Array) -> Array:
    return jnp.minimum(image * jax.random.uniform(key, minval=0.2, maxval=1.8), 255)


CORRUPTIONS = {"blur": _blur, "pepper": _pepper, "jitter": _brightness}
"""Table 6 of the SSFormers paper."""
