"""Photos as people have them -> upright uint8 RGB squares. Training and prediction share this."""

import contextlib
import functools
import io
import itertools
import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fsl_jax.errors import UserError
from fsl_jax.runtime.threads import CORES, map_ahead

MOST_PIXELS = 250_000_000  # the largest phone cameras give 200 million
FORMATS = {  # Pillow has more, and for some of them it starts other programs
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm", ".pbm"),
    "AVIF": (".avif",),
    "HEIF": (".heic", ".heif"),
}
EXTENSIONS = tuple(itertools.chain(*FORMATS.values()))
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
PER_TASK = 8  # images that a thread takes at once
MOST_THREADS = 16

Source = str | os.PathLike[str] | bytes | Image.Image | np.ndarray


class UnreadableImage(UserError):
    """Its message is the file's name, if it has one, and then `reason`."""

    def __init__(self, reason: str, name: str = "") -> None:
        super().__init__(f"{name or 'The image'} {reason}.")
        self.reason = reason


def read_image(source: Source, size: int, enlarge: bool = True) -> np.ndarray:
    """uint8 [size, size, 3]: the whole picture, squeezed to a square, on white if transparent.

    An array is [H, W] or [H, W, 1 to 4], with integers to 255, uint16, or floats from 0 to 1.
    Without `enlarge`, a side that is shorter than `size` keeps its length.
    """
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    try:
        if name or isinstance(source, bytes):
            return _decode(source, size, enlarge)
        if isinstance(source, Image.Image):
            return _square(ImageOps.exif_transpose(source), size, enlarge)
        array = np.asarray(source)
        if array.shape == (size, size, 3) and array.dtype == np.uint8:
            return array
        return _square(_from_array(array), size, enlarge)
    except UnreadableImage as error:
        reason = error.reason
    except Image.DecompressionBombError:
        reason = f"has more than the limit of {MOST_PIXELS:,} pixels"
    except Exception as error:  # on damaged files, Pillow's decoders raise errors of many types
        reason = f"cannot be read: {getattr(error, 'strerror', None) or error}".rstrip(".\n")
    raise UnreadableImage(reason, name)


def read_images(
    sources: Iterable[Source], size: int, enlarge: bool = True
) -> Iterator[np.ndarray | UnreadableImage]:
    """Each source's pixels or its error: in order, decoded in parallel, in bounded memory."""

    def attempt(source: Source) -> np.ndarray | UnreadableImage:
        try:
            return read_image(source, size, enlarge)
        except UnreadableImage as error:
            return error

    remaining = iter(sources)
    tasks = iter(lambda: list(itertools.islice(remaining, PER_TASK)), [])
    for done in map_ahead(lambda task: list(map(attempt, task)), tasks, min(CORES, MOST_THREADS)):
        yield from done


@functools.cache
def _formats() -> list[str]:
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    if Image.MAX_IMAGE_PIXELS:  # Pillow's own limit is below real photos
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS)
    return [name for name in FORMATS if name in Image.OPEN]


def _decode(source: Any, size: int, enlarge: bool) -> np.ndarray:
    with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        try:
            image = Image.open(file, formats=_formats())
        except UnidentifiedImageError:
            file.seek(0)
            raise UnreadableImage(_why_no_image(file.read(64))) from None
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        # A JPEG decodes at down to an eighth of its size. The margin leaves the resize its effect.
        image.draft(None, (2 * size, 2 * size))
        ImageOps.exif_transpose(image, in_place=True)
        return _square(image, size, enlarge)


def _why_no_image(start: bytes) -> str:
    if not start:
        return "is empty"
    if start.lstrip().startswith(b"<"):
        return "is a web page, not an image"
    if start[4:8] == b"ftyp" and "HEIF" not in _formats():
        return "needs the HEIC decoder: pip install 'fsl_jax[heic]'"
    return "is damaged, or is not an image"


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not (array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4))):
        raise UnreadableImage(f"has shape {array.shape}, not [height, width, channels]")
    kind, deep = array.dtype.kind, array.dtype.kind == "u" and array.itemsize == 2
    white = 1 if kind in "fb" else 65_535 if deep else 255
    if not 0 <= array.min() <= array.max() <= white:
        raise UnreadableImage(
            f"has {array.dtype} values from {array.min():g} to {array.max():g}, not 0 to {white}"
        )
    if white != 255:
        array = np.rint(array * np.float32(255 / white))
    return Image.fromarray(array.astype(np.uint8, copy=False))


def _square(image: Image.Image, size: int, enlarge: bool) -> np.ndarray:
    if image.mode.startswith("I"):  # Pillow's own conversion clips deep images to white
        image = _from_array(np.asarray(image).clip(0, 65_535).astype(np.uint16))
    elif image.mode == "F":
        image = _from_array(np.asarray(image))
    if image.has_transparency_data:
        layer, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    if image.mode not in ("RGB", "L"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    shape = (size, size) if enlarge else (min(image.width, size), min(image.height, size))
    return np.asarray(image.resize(shape, Image.Resampling.BICUBIC).convert("RGB"))


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def is_stray(name: str) -> bool:
    """Whether a system, and not the user, put this file or folder there."""
    return name.startswith(".") or name in SYSTEM_FOLDERS


def class_name(name: str) -> str:
    """Valid text, spelled the same on every system: macOS stores accents apart from letters."""
    valid = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", valid)


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[Path, list[str]]]:
    """Each folder and the names of its files, sorted, parents first. It follows links."""
    if (real := folder.resolve()) in above:
        return
    with os.scandir(folder) as listing:
        entries = sorted((e.name, e.is_dir()) for e in listing if not is_stray(e.name))
    yield folder, [name for name, is_folder in entries if not is_folder]
    for name, is_folder in entries:
        if is_folder:
            yield from walk(folder / name, (*above, real))


def find_images(folder: str | Path) -> list[Path]:
    """The image files at any depth, sorted."""
    if not Path(folder).is_dir():
        raise UserError(f"There is no folder {Path(folder).resolve()}.")
    return sorted(at / name for at, names in walk(Path(folder)) for name in filter(is_image, names))


def find_classes(folder: str | Path) -> dict[str, list[Path]]:
    """Each subfolder's name -> its images at any depth. Images in `folder` itself have no class."""
    classes: dict[str, list[Path]] = {}
    for path in find_images(folder):
        if len(parts := path.relative_to(folder).parts) > 1:
            classes.setdefault(class_name(parts[0]), []).append(path)
    return dict(sorted(classes.items()))
