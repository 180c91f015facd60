"""Features that were computed elsewhere, as a table like any other."""

import hashlib
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from fsl_jax.data import splitting
from fsl_jax.data.readers.listing import UNSPLIT, Listing, Row, check_download
from fsl_jax.data.readers.names import SPLIT_NAMES, split_of
from fsl_jax.data.settings import FEATURES, DataSettings
from fsl_jax.data.table import SPLITS, Dataset, Split
from fsl_jax.errors import UserError, some

FORM = "an .npz file with the arrays `features`, `labels` and optionally `split`"


def load(data: DataSettings, to_test: bool) -> Dataset:
    path = Path(data.path).expanduser().resolve()
    if not path.is_file():
        raise UserError(
            f"Set --config.data.path to {FORM}." + f" {path} is no file." * bool(data.path)
        )
    check_download(path)
    arrays, name = {}, ""
    try:
        with np.load(path) as file:
            held = file.files
            for name in {"features", "labels", "split"}.intersection(held):
                arrays[name] = file[name]
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        if "pickle" in str(error) and name:
            cure = "np.stack(features)" if name == "features" else f"np.asarray({name}, str)"
            raise UserError(f"`{name}` in {path} holds Python objects. Save {cure}.") from error
        raise UserError(f"{path} is damaged, or is not {FORM}.") from error
    if not arrays.keys() >= {"features", "labels"}:
        raise UserError(f"{path} holds {some(held) or 'nothing'}, and must be {FORM}.")
    return table(data, to_test, **arrays)


def table(
    data: DataSettings, to_test: bool, features: Any, labels: Any, split: Any = None
) -> Dataset:
    """Features [B, C] or [B, P, C], with a class and maybe a split for each."""
    features = _tokens(features)
    labels = _names(labels, "labels", len(features))
    splits: list[Any] = [UNSPLIT] * len(labels)
    if split is not None:
        names = _names(split, "split", len(labels))
        if unknown := sorted(name for name in set(names) if not split_of(name)):
            raise UserError(
                f"`split` holds {some(unknown, 3)}. Choose from: {', '.join(SPLIT_NAMES)}."
            )
        splits = list(map(split_of, names))
    listing = Listing({})
    for number, (where, label) in enumerate(zip(splits, labels, strict=True)):
        row = Row(FEATURES, features.__getitem__, number)
        listing.splits.setdefault(where, {}).setdefault(label, []).append(row)
    splitting.assign(listing, data, to_test and listing.splits.keys() != set(SPLITS))

    # As with images, a class's rows are in the order of their hashes.
    hashes = [hashlib.sha256(row.tobytes()).digest() for row in features]
    fingerprint, tables = hashlib.sha256(), {}
    for where, classes in listing.splits.items():
        members = [
            sorted(
                (row.number for row in classes[name] if isinstance(row, Row)),
                key=hashes.__getitem__,
            )
            for name in sorted(classes)
        ]
        rows, counts = np.concatenate(members), np.array(list(map(len, members)), "<i8")
        tables[where] = Split(where, features[rows], tuple(sorted(classes)), counts)
        fingerprint.update(b"".join(hashes[row] for row in rows) + counts.tobytes())
    if copies := len(hashes) - len(set(hashes)):
        listing.notes.append(f"{copies:,} rows of features are copies of others.")
    tables = {name: tables.get(name, tables["test"]) for name in SPLITS}
    return Dataset(FEATURES, tables, fingerprint.hexdigest()[:16], tuple(listing.notes))


def _tokens(features: Any) -> np.ndarray:
    """-> float32 [B, P, C]."""
    try:
        tokens = np.asarray(features).astype(np.float32, copy=False)
    except (ValueError, TypeError) as error:
        raise UserError(f"`features` must be an array of numbers: {error}") from error
    if tokens.ndim not in (2, 3) or not tokens.size:
        raise UserError(
            "`features` must be [images, channels] or [images, positions, channels], not "
            f"{tokens.shape}. "
            "PyTorch's maps [B, C, H, W] become that by .flatten(2).transpose(1, 2)."
        )
    tokens = tokens.reshape(len(tokens), -1, tokens.shape[-1])
    if len(bad := np.flatnonzero(~np.isfinite(tokens).all((1, 2)))):
        raise UserError(f"These rows of `features` hold NaN or infinity: {some(bad)}.")
    return tokens


def _names(values: Any, what: str, count: int) -> list[str]:
    values = np.asarray(values)
    if values.shape not in ((count,), (count, 1)):
        raise UserError(
            f"There are {count:,} rows of features, and `{what}` has the shape {values.shape}."
        )
    if values.dtype.kind == "f":
        if (values % 1 != 0).any():
            raise UserError(
                f"`{what}` must be whole numbers or text, and holds {values[values % 1 != 0][0]}."
            )
        values = values.astype(int)
    return [v.decode() if isinstance(v, bytes) else str(v) for v in values.ravel().tolist()]
