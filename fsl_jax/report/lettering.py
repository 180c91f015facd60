"""How figures are styled and saved. Users' names stay plain text, in fonts that have them."""

import contextlib
import functools
import io
from collections.abc import Iterable, Iterator

from matplotlib import font_manager, style
from matplotlib.figure import Figure
from PIL import Image

from fsl_jax.workdir import Workdir

FONT = "DejaVu Sans"
LONGEST = 30


@contextlib.contextmanager
def figure_style(names: Iterable[str]) -> Iterator[None]:
    """Draw and save within this. It sets aside the user's matplotlibrc, and $ starts no formula."""
    families = sorted(filter(None, map(_family, set("".join(names)))))
    settings = {
        "font.family": list(dict.fromkeys([FONT, *families])),
        "font.size": 9,
        "text.parse_math": False,
        "pdf.fonttype": 42,  # publishers refuse the default, Type 3
        "figure.dpi": 120,
        "figure.constrained_layout.use": True,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.axisbelow": True,
        "grid.color": "0.9",
        "legend.frameon": False,
    }
    with style.context(settings, after_reset=True):
        yield


def save(folder: Workdir, name: str, figure: Figure, formats: Iterable[str] = ()) -> Image.Image:
    """Write figures/NAME as PNG, and in other `formats`. Returns the PNG."""
    for kind in (*formats, "png"):
        figure.savefig(buffer := io.BytesIO(), format=kind, dpi=None if kind == "png" else 300)
        folder.write(f"figures/{name}.{kind}", buffer.getvalue())
    return Image.open(buffer)


def lettered(name: str, longest: int = LONGEST) -> str:
    """A character that no font has becomes its code point. A long name loses its middle."""
    text = "".join(c if _family(c) else f"\\u{ord(c):04x}" for c in name)
    half = longest // 2
    return text if len(text) <= longest else f"{text[: half - 1]}…{text[-half:]}"


@functools.cache
def _family(character: str) -> str | None:
    others = {font.name for font in font_manager.fontManager.ttflist if font.style == "normal"}
    # Matplotlib's Last Resort font has every character, as a box.
    for family in (FONT, *sorted(name for name in others if not name.startswith("Last Resort"))):
        if character.isprintable() and ord(character) in _characters(family):
            return family
    return None


@functools.cache
def _characters(family: str) -> set[int]:
    file = font_manager.findfont(font_manager.FontProperties(family=[family]))
    return set(font_manager.get_font(file).get_charmap())
