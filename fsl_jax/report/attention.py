"""What a head attended to, drawn on the image."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw

from fsl_jax.heads.base import Figure
from fsl_jax.model.encoder import Encoder

SIDE = 192  # small images are enlarged to this, so that lines on them can be thin
DIMMED = 0.35  # the brightness of what no kept patch covers

HEAT = "inferno"

Picture = np.ndarray | Image.Image
Grids = tuple[int, ...]


def overlay(
    image: Picture, extras: Mapping[str, Any], encoder: Encoder, label: int
) -> Image.Image | None:
    """One query's kept patches (SSFormers), or its attention for the class `label` (CAN).

    `image` is what the encoder saw, and `extras` is this query's slice of `Scores.extras`.
    Other heads have nothing to show, and give None.
    """
    if Figure.PATCHES.value in extras:
        kept = np.asarray(extras[Figure.PATCHES.value])
        return dim_dropped(image, kept, grids_of(encoder, len(kept)))
    if Figure.CROSS_ATTENTION.value in extras:
        attention = np.asarray(extras[Figure.CROSS_ATTENTION.value])[label]
        return heat_map(image, attention, grids_of(encoder, len(attention)))
    return None


def grids_of(encoder: Encoder, positions: int) -> Grids:
    """The square grids whose cells, row by row and grid after grid, are an image's tokens."""
    return tuple(encoder.grids) if encoder.kind == "pyramid" else (math.isqrt(positions),)


def cells(grids: Grids) -> np.ndarray:
    """Each token's left, top, right and bottom edges, from 0 to 1: [P, 4]."""
    places = ((grid, *divmod(cell, grid)) for grid in grids for cell in range(grid * grid))
    return np.array([np.array([x, y, x + 1, y + 1]) / grid for grid, y, x in places])


def enlarged(image: Picture) -> Image.Image:
    picture = image if isinstance(image, Image.Image) else Image.fromarray(np.asarray(image))
    side = max(SIDE, *picture.size)
    return picture.convert("RGB").resize((side, side), Image.Resampling.BICUBIC)


def dim_dropped(image: Picture, kept: np.ndarray, grids: Grids) -> Image.Image:
    """The more grids keep a pixel's cell, the brighter it is. Kept cells are framed."""
    picture = enlarged(image)
    share = _spread(kept, grids, picture.width, Image.Resampling.NEAREST)
    brightness = DIMMED + (1 - DIMMED) * np.sqrt(share)
    picture = Image.fromarray((np.asarray(picture) * brightness[..., None]).astype(np.uint8))
    return framed(
        picture, [(int(position), "white") for position in np.flatnonzero(kept)], grids, 1
    )


def heat_map(
    image: Picture, values: np.ndarray, grids: Grids, scale: tuple[float, float] | None = None
) -> Image.Image:
    """Values [P] over the image in grey, from dark to yellow along `scale`, or their own range."""
    least, most = scale or (values.min(), values.max())
    picture = enlarged(image).convert("L").convert("RGB")
    heat = _spread(values, grids, picture.width, Image.Resampling.BILINEAR)
    heat = ((heat - least) / (most - least or math.inf)).clip(0, 1)
    colours = Image.fromarray(colormaps[HEAT](heat, bytes=True)[..., :3])
    return Image.blend(picture, colours, 0.55)


def framed(
    image: Picture, marks: Sequence[tuple[int, str]], grids: Grids, width: int = 4
) -> Image.Image:
    """Frame the cell of each (position, colour). A patch reaches half a cell past its own."""
    picture = enlarged(image)
    for order, (position, colour) in enumerate(marks):
        left, top, right, bottom = cells(grids)[position] * picture.width
        inset = width * sum(position == earlier for earlier, _ in marks[:order])
        box = (left + inset, top + inset, right - 1 - inset, bottom - 1 - inset)
        ImageDraw.Draw(picture).rectangle(box, outline=colour, width=width)
    return picture


def _spread(values: np.ndarray, grids: Grids, side: int, method: Image.Resampling) -> np.ndarray:
    """Values [P] -> pixels [side, side], averaged over the grids."""
    parts = np.split(np.asarray(values, np.float32), np.cumsum(np.square(grids))[:-1])
    layers = [
        np.asarray(Image.fromarray(part.reshape(grid, grid)).resize((side, side), method))
        for part, grid in zip(parts, grids, strict=True)
    ]
    return np.mean(layers, 0)
