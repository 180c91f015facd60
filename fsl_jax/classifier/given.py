"""What Python programs pass as images and labels -> plain lists."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from fsl_jax.classifier import support
from fsl_jax.data.readers import files
from fsl_jax.data.readers.images import Source
from fsl_jax.errors import UserError

ONLY_CLASS = "normal"
CHANNELS = (1, 3, 4)


def examples(images: Any, y: Any, known: Sequence[Any] = ()) -> tuple[list[Source], list[Any]]:
    """Without labels, a folder or a table is read as `--support` is. Others are of one class."""
    is_table = isinstance(images, str | os.PathLike) and Path(images).suffix.lower() in files.TABLES
    if y is None and (is_table or _is_folder(images)):
        pairs, notes = support.read(Path(images).expanduser())
        for note in notes:
            warnings.warn(note, stacklevel=4)
        return [path for path, _ in pairs], support.as_known([name for _, name in pairs], known)
    found = sources(images)
    if y is None and found and len(known) > 1:
        raise UserError("There are several classes, so give the examples' labels.")
    return found, [(*known, ONLY_CLASS)[0]] * len(found) if y is None else labels(y)


def sources(images: Any) -> list[Source]:
    """One photo by itself counts as a list of one, and a folder as its photos, sorted."""
    if _is_folder(images):
        folder = Path(images).expanduser()
        if not (paths := [x for x in files.find_files(folder) if files.is_image(x.name)]):
            raise UserError(f"{folder.resolve()} holds no images.")
        return list(paths)
    shape: tuple[int, ...] = getattr(images, "shape", ())
    is_one = isinstance(images, str | bytes | os.PathLike | Image.Image) or _is_file(images)
    if is_one or (len(shape) == 3 and shape[2] in CHANNELS):
        return [_source(images)]
    if len(shape) == 2 and (hasattr(images, "columns") or np.asarray(images).dtype.kind in "OSU"):
        if shape[1] != 1:
            raise UserError(f"The images are a table of {shape[1]} columns. Give one column.")
        images = np.asarray(images)[:, 0]
    elif len(shape) == 3 and shape[0] == 3:
        if not hasattr(images, "detach"):  # PyTorch's images always have their channels first
            raise UserError(
                f"Shape {tuple(shape)} may be one image with its channels first, or three grey "
                "ones. Give a list, as in [image]."
            )
        images = [images]
    return list(map(_source, images))


def labels(given: Any) -> list[Any]:
    if given is None:
        return []
    array = column_or_1d([given] if np.isscalar(given) else _listed(given))
    with warnings.catch_warnings(action="ignore"):  # few examples per class are no accident here
        check_classification_targets(array)
    return list(array.tolist())


def _listed(given: Any) -> Any:
    return given if hasattr(given, "shape") else list(given)


def _source(image: Any) -> Source:
    if _is_file(image):
        if image.seekable():  # so that it can be given again
            image.seek(0)
        return bytes(image.read())
    if hasattr(image, "detach"):  # PyTorch's, which may be on a GPU
        image = image.detach().cpu()
        image = (image.float() if image.is_floating_point() else image).numpy()
    shape: tuple[int, ...] = getattr(image, "shape", ())
    is_planar = len(shape) == 3 and shape[0] in CHANNELS and shape[2] > max(CHANNELS)
    return np.moveaxis(np.asarray(image), 0, 2) if is_planar else image


def _is_file(image: Any) -> bool:
    return hasattr(image, "read") and hasattr(image, "seekable")


def _is_folder(images: Any) -> bool:
    return isinstance(images, str | os.PathLike) and Path(images).expanduser().is_dir()
