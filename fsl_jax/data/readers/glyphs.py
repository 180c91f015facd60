"""The built-in dataset: characters as classes, drawn in the fonts that ship with matplotlib."""

import collections
import unicodedata
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fsl_jax.data.augment import LUMA

IMAGES_PER_CLASS = 40
LEAST_FONTS = 16
LOOK_ALIKE = 0.85  # the correlation at which two characters count as one
SIDE = 32


def draw_glyphs() -> dict[str, dict[str, list[np.ndarray]]]:
    """Split -> class -> images. The same at every call."""
    rng = np.random.default_rng(0)
    splits: dict[str, dict[str, list[np.ndarray]]] = {"train": {}, "val": {}, "test": {}}
    shapes = _distinct_shapes()
    for place, character in enumerate(rng.permutation(list(shapes))):
        split = ("train", "train", "train", "val", "test")[place % 5]
        inks = shapes[character]
        splits[split][unicodedata.name(character).lower()] = [
            _draw(inks[i % len(inks)], rng) for i in rng.permutation(IMAGES_PER_CLASS)
        ]
    return splits


def _distinct_shapes() -> dict[str, list[Image.Image]]:
    """Each character in each font that has it, without accented forms and look-alikes."""
    import matplotlib
    from matplotlib.ft2font import FT2Font

    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    fonts = collections.defaultdict(list)
    # The other fonts there are TeX's, whose character codes are not Unicode.
    for path in sorted([*folder.glob("DejaVu*.ttf"), *folder.glob("STIXGeneral*.ttf")]):
        font = ImageFont.truetype(path, 48)
        for code in FT2Font(str(path)).get_charmap():
            fonts[chr(code)].append(font)

    shapes, seen = {}, np.empty((0, 16 * 16))
    for character in sorted(fonts):
        if (
            len(fonts[character]) < LEAST_FONTS
            or unicodedata.category(character) not in ("Lu", "Ll", "Lo", "Nd", "Sc", "Sm", "So")
            or unicodedata.decomposition(character)
        ):
            continue
        inks = [_ink(character, font) for font in fonts[character]]
        typical = np.mean([np.asarray(ink.resize((16, 16))).ravel() for ink in inks], 0)
        typical -= typical.mean()
        typical /= np.linalg.norm(typical) + 1e-9
        if (seen @ typical < LOOK_ALIKE).all():
            shapes[character] = inks
        seen = np.vstack([seen, typical])
    return shapes


def _ink(character: str, font: ImageFont.FreeTypeFont) -> Image.Image:
    """The character alone, filling a square, so that `o` and `O` are look-alikes too."""
    canvas = Image.new("L", (128, 128))
    ImageDraw.Draw(canvas).text((64, 64), character, fill=255, font=font, anchor="mm")
    ink = canvas.crop(canvas.getbbox())
    square = Image.new("L", (max(ink.size),) * 2)
    square.paste(ink, ((square.width - ink.width) // 2, (square.height - ink.height) // 2))
    return square


def _draw(ink: Image.Image, rng: np.random.Generator) -> np.ndarray:
    size = int(rng.integers(20, 28))
    left, top = rng.integers(0, SIDE - size + 1, 2).tolist()
    while True:
        paper, colour = rng.integers(0, 256, (2, 3))
        if abs((paper - colour) @ LUMA) > 70:
            break
    image = Image.new("RGB", (SIDE, SIDE), tuple(paper.tolist()))
    mask = ink.resize((size, size), Image.Resampling.BILINEAR)
    image.paste(tuple(colour.tolist()), (left, top, left + size, top + size), mask)
    return np.asarray(image)
