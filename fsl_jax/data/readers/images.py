"""Photos as people have them -> upright uint8 RGB squares. Training and prediction share this."""

import contextlib
import functools
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageFilter, PngImagePlugin, UnidentifiedImageError

from fsl_jax.data.readers.files import FORMATS
from fsl_jax.data.readers.levels import Levels, Range
from fsl_jax.errors import UserError
from fsl_jax.runtime.threads import CORES, map_ahead

MOST_PIXELS = 250_000_000  # the largest phone cameras give 200 million
MOST_METADATA_BYTES = 2**28
PER_TASK = 8  # images that a thread takes at once
MOST_THREADS = 16
UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
ON_ITS_SIDE = (5, 6, 7, 8)
DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")  # Pillow's name for such a file's layout

Source = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
Box = tuple[float, float, float, float]  # left, top, right and bottom, as shares of the sides
ALL: Box = (0, 0, 1, 1)


class UnreadableImage(UserError):
    """Its message is the file's name, if it has one, and then `reason`."""

    def __init__(self, reason: str, name: str = "") -> None:
        super().__init__(f"{name or 'The image'} {reason}.")
        self.reason = reason


def read_image(
    source: Source, size: int, enlarge: bool = True, levels: Levels | None = None, box: Box = ALL
) -> np.ndarray:
    """uint8 [size, size, 3]: the whole picture, or a `box` of it, squeezed to a square.

    An array is [H, W] or [H, W, 1 to 4], with integers to 255, uint16, or floats from 0 to 1.
    Without `enlarge`, a side that is shorter than `size` keeps its length. `levels` are those of
    the picture's set.
    """
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    try:
        fits = getattr(source, "shape", ()) == (size, size, 3) and box == ALL
        if fits and np.asarray(source).dtype == np.uint8:
            return np.asarray(source)
        with _opened(source) as (image, deep):
            if deep is not None:
                image = _from_deep(deep, levels or Levels(tuple), image)
            elif isinstance(image, ImageFile.ImageFile) and image is not source:
                # A JPEG decodes at down to an eighth. The margin leaves the resize its effect.
                side = round(2 * size / min(box[2] - box[0], box[3] - box[1]))
                image.draft(None, (side, side))
            return _square(_cropped(_upright(image), box), size, enlarge)
    except UnreadableImage as error:
        reason = error.reason
    except Image.DecompressionBombError:
        reason = f"has more than the limit of {MOST_PIXELS:,} pixels"
    except Exception as error:  # on damaged files, Pillow's decoders raise errors of many types
        reason = f"cannot be read: {getattr(error, 'strerror', None) or error}".rstrip(".\n")
    raise UnreadableImage(reason, name)


def read_images(
    sources: Iterable[Source], size: int, enlarge: bool = True, levels: Levels | None = None
) -> Iterator[np.ndarray | UnreadableImage]:
    """Each source's pixels or its error: in order, decoded in parallel, in bounded memory."""

    def attempt(source: Source) -> np.ndarray | UnreadableImage:
        try:
            return read_image(source, size, enlarge, levels)
        except UnreadableImage as error:
            return error

    remaining = iter(sources)
    tasks = iter(lambda: list(itertools.islice(remaining, PER_TASK)), [])
    for done in map_ahead(lambda task: list(map(attempt, task)), tasks, min(CORES, MOST_THREADS)):
        yield from done


def levels_of(
    sources: Callable[[], Iterable[Source]], known: Mapping[str, Range] | None = None
) -> Levels:
    """The levels of a set, whose `sources` are gone through only if one has more than 8 bits."""

    def deep_pictures() -> Iterator[np.ndarray]:
        for source in sources():
            with contextlib.suppress(Exception), _opened(source) as (_, deep):
                yield from [] if deep is None else [_colours(deep)]

    return Levels(deep_pictures, known)


def sides(source: Source) -> tuple[int, int]:
    """The upright width and height. 0 if the image cannot be opened, which reading will report."""
    with contextlib.suppress(Exception), _opened(source) as (image, _):
        # A TIFF's size is upright already.
        tag = image.format != "TIFF" and _orientation(image)
        return image.size[::-1] if tag in ON_ITS_SIDE else image.size
    return 0, 0


@functools.cache
def _formats() -> list[str]:
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    if Image.MAX_IMAGE_PIXELS:  # Pillow's own limits are below real photos
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS)
    for limit in ("MAX_TEXT_CHUNK", "MAX_TEXT_MEMORY"):
        setattr(PngImagePlugin, limit, max(getattr(PngImagePlugin, limit), MOST_METADATA_BYTES))
    return [name for name in FORMATS if name in Image.OPEN]


@contextlib.contextmanager
def _opened(source: Any) -> Iterator[tuple[Image.Image, np.ndarray | None]]:
    """The image, perhaps not decoded yet, and its values if they have more than 8 bits."""
    if isinstance(source, Image.Image):
        yield source, _deep_grey(source)
    elif not isinstance(source, str | os.PathLike | bytes):
        yield _from_array(np.asarray(source))
    else:
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            try:
                image = Image.open(file, formats=_formats())
            except UnidentifiedImageError:
                file.seek(0)
                raise UnreadableImage(_why_no_image(file.read(64))) from None
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image, _deep_grey(image) if image.mode[:3] != "RGB" else _deep_colour(image, file)


def _deep_grey(image: Image.Image) -> np.ndarray | None:
    return np.asarray(image) if image.mode[0] in "IF" else None


def _deep_colour(image: ImageFile.ImageFile, file: IO[bytes]) -> np.ndarray | None:
    """Of 16-bit colour Pillow keeps the high bytes. With the byte order reversed, the low ones."""

    def decoded(tiles: list[Any]) -> np.ndarray:
        again = Image.open(file, formats=_formats())
        again.tile = tiles
        return np.asarray(again)

    def swapped(layout: Any) -> Any:
        if not isinstance(layout, str):
            return swapped(layout[0]), *layout[1:]
        return DEEP_COLOUR.sub(lambda found: found[1] + ("L" if found[2] == "B" else "B"), layout)

    tiles, layout = list(image.tile), image.tile and image.tile[0].args
    if layout == "LA;16B":  # four bytes, which Pillow can also take as they are
        return decoded([tiles[0]._replace(args="RGBA")]).view(">u2").astype(np.uint16)
    if layout == ("RGB", 65_535) and tiles[0].codec_name == "ppm":
        tiles = [tiles[0]._replace(codec_name="raw", args=(layout := "RGB;16B"))]
    if not DEEP_COLOUR.search(str(layout)):
        return None
    low = decoded([tile._replace(args=swapped(tile.args)) for tile in tiles])
    image.tile = tiles  # loading it takes off a TIFF's orientation, which has been applied
    return np.asarray(image).astype(np.uint16) << 8 | low


def _why_no_image(start: bytes) -> str:
    if not start:
        return "is empty"
    if start.lstrip().startswith(b"<"):
        return "is a web page, not an image"
    if start[4:8] == b"ftyp" and "HEIF" not in _formats():
        return "needs the HEIC decoder: pip install 'fsl_jax[heic]'"
    return "is damaged, or is not an image"


def _from_array(array: np.ndarray) -> tuple[Image.Image, np.ndarray | None]:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not (array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4))):
        raise UnreadableImage(f"has shape {array.shape}, not [height, width, channels]")
    if array.dtype.kind == "u" and array.itemsize == 2:
        return Image.new("1", array.shape[1::-1]), array
    white = 1 if array.dtype.kind in "fb" else 255
    if not 0 <= array.min() <= array.max() <= white:
        raise UnreadableImage(
            f"has {array.dtype} values from {array.min():g} to {array.max():g}, not 0 to {white}"
        )
    if white != 255:
        array = np.rint(array * np.float32(255))
    return Image.fromarray(array.astype(np.uint8, copy=False)), None


def _colours(values: np.ndarray) -> np.ndarray:
    """Without the alpha channel, if there is one."""
    return values[..., :-1] if values.ndim == 3 and values.shape[2] in (2, 4) else values


def _from_deep(values: np.ndarray, levels: Levels, original: Image.Image) -> Image.Image:
    pixels = levels.to_bytes(colours := _colours(values))
    if colours is not values:
        pixels = np.dstack([pixels, (values[..., -1] >> 8).astype(np.uint8)])
    return _upright(Image.fromarray(pixels), original)


def _upright(image: Image.Image, tagged: Image.Image | None = None) -> Image.Image:
    """Pillow's `exif_transpose` also writes the other tags anew, and fails on any odd one."""
    image.load()  # which turns a TIFF, and removes its tag
    tag = _orientation(tagged or image)
    return image.transpose(UPRIGHT[tag]) if tag in UPRIGHT else image


def _orientation(image: Image.Image) -> int:
    with contextlib.suppress(Exception):
        return int(image.getexif()[ExifTags.Base.Orientation])
    return 1


def _cropped(image: Image.Image, box: Box) -> Image.Image:
    return image if box == ALL else image.crop(tuple(np.multiply(box, 2 * image.size)))


def _square(image: Image.Image, size: int, enlarge: bool) -> np.ndarray:
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, _ground(layer))
        image.paste(layer, mask=layer)
    if image.mode not in ("RGB", "L"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    shape = (size, size) if enlarge else (min(image.width, size), min(image.height, size))
    return np.asarray(image.resize(shape, Image.Resampling.BICUBIC).convert("RGB"))


def _ground(layer: Image.Image) -> str:
    """White, unless a good part of what is drawn, and of its outline, would vanish on it."""
    small = layer.reduce(max(min(layer.size) // 128, 1))
    alpha, is_white = small.getchannel("A"), np.asarray(small.convert("L")) >= 224
    drawn = np.asarray(alpha) > alpha.getextrema()[1] / 2  # type: ignore[operator]
    outline = drawn & ~np.asarray(Image.fromarray(drawn).filter(ImageFilter.MinFilter(3)))
    lost = (4 * (is_white & part).sum() > part.sum() for part in (drawn, outline))
    return "dimgray" if all(lost) else "white"
