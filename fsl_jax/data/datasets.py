"""Name and path -> a dataset."""

import hashlib
import json
import pickle
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from fsl_jax.data.glyphs import draw_glyphs
from fsl_jax.data.table import Dataset, Split
from fsl_jax.errors import UserError


def load(data: ConfigDict) -> Dataset:
    """The dataset that `config.data` describes."""
    listing = draw_glyphs() if data.name == "glyphs" else _cifar(data.name, Path(data.path))
    digest, splits = hashlib.sha256(), {}
    for name, classes in listing.items():
        names = sorted(classes)
        images = [im for c in names for im in sorted(classes[c], key=_pixel_hash)]
        counts = np.array([len(classes[c]) for c in names])
        splits[name] = Split(name, np.stack(images), tuple(names), counts)
        digest.update(splits[name].images.tobytes() + counts.tobytes())
    return Dataset(data.name, splits, digest.hexdigest()[:16])


def _pixel_hash(image: np.ndarray) -> bytes:
    return hashlib.sha256(image.tobytes()).digest()


def _cifar(name: str, path: Path) -> dict[str, dict[str, Sequence[np.ndarray]]]:
    if not (path / "meta").exists():
        raise UserError(f"{path.resolve()} does not hold cifar-100-python.")
    meta, *parts = (pickle.loads((path / n).read_bytes()) for n in ("meta", "train", "test"))
    images = np.concatenate([p["data"] for p in parts]).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    labels = np.array(meta["fine_label_names"])[np.concatenate([p["fine_labels"] for p in parts])]
    lists = json.loads((Path(__file__).parent / "splits" / f"{name}.json").read_text())
    return {s: {c: list(images[labels == c]) for c in classes} for s, classes in lists.items()}
