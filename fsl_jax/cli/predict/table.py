"""predictions.csv."""

import contextlib
import csv
import dataclasses
import hashlib
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from fsl_jax.classifier import storage
from fsl_jax.classifier.support import UNKNOWN
from fsl_jax.data.readers import cells
from fsl_jax.errors import UserError
from fsl_jax.runtime import caches
from fsl_jax.runtime.console import reader_may_leave, say

COLUMNS = ("path", "label", "probability")
OWN_HEADER = re.compile(r"path(,((closest_|true_)?label|probability|anomaly)(_\d+)?)+(,error)?")
SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": ",", "": ","}
STANDARD_OUTPUT, USUAL_NAME = Path("-"), "predictions.csv"


@dataclasses.dataclass(frozen=True)
class Prediction:
    """One photo's result, as it is shown."""

    path: Path
    ranked: Sequence[tuple[str, float]] = ()  # labels and probabilities; empty after an error
    unknown: bool = False
    truth: str = ""  # from its folder's name, if that is a class
    error: str = ""
    anomaly: float | None = None

    @property
    def label(self) -> str:
        return UNKNOWN if self.unknown else self.ranked[0][0] if self.ranked else ""

    @property
    def wrong(self) -> bool:
        return bool(self.truth and self.ranked and self.label != self.truth)


def columns(top_k: int, unknown: bool, truth: bool) -> list[str]:
    ranked = [f"{name}_{rank}" for rank in range(2, top_k + 1) for name in COLUMNS[1:]]
    optional = ["closest_label", "anomaly"] * unknown + ["true_label"] * truth
    return [*COLUMNS, *ranked, *optional, "error"]


@contextlib.contextmanager
def writer(
    path: Path, columns: Sequence[str], plain_ascii: bool, output: TextIO
) -> Iterator[Callable[[Prediction], None]]:
    """Writes a row at a time. Excel needs a byte-order mark to read anything beyond ASCII."""
    if path == STANDARD_OUTPUT:
        yield _printer(columns, output)
        return
    encoding, separator = "utf-8" if plain_ascii else "utf-8-sig", SEPARATORS[path.suffix.lower()]
    with storage.replacing(path) as partial:
        with partial.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            rows = csv.DictWriter(file, columns, extrasaction="ignore", delimiter=separator)
            rows.writeheader()
            yield lambda prediction: rows.writerow(_cells(prediction))
        written = _digest(partial)
        if (
            path.exists()
            and path.stat().st_size
            and _digest(path) not in (written, _recorded(path))
        ):
            names = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
            path.rename(aside := next(name for name in names if not name.exists()))
            say(f"The earlier {path.name} may have been edited, and is kept as {aside.name}")
    if caches.writable(_record(path).parent):
        _record(path).write_text(written)


def _printer(columns: Sequence[str], output: TextIO) -> Callable[[Prediction], None]:
    def write(row: dict[str, str]) -> None:
        with reader_may_leave(output):
            rows.writerow({name: printable(text) for name, text in row.items()})
            output.flush()

    rows = csv.DictWriter(output, columns, extrasaction="ignore", lineterminator="\n")
    write(dict(zip(columns, columns, strict=True)))
    return lambda prediction: write(_cells(prediction))


def printable(text: str) -> str:
    """File names may hold what the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def target(given: str) -> Path:
    """The file that `--out` names, or `STANDARD_OUTPUT`."""
    if given in ("-", "/dev/stdout"):
        return STANDARD_OUTPUT
    path = Path(given).expanduser()
    return path / USUAL_NAME if given.endswith("/") or path.is_dir() else path


def check_target(path: Path) -> None:
    """Refuse to replace a table that has been corrected or added to since it was written."""
    if path == STANDARD_OUTPUT:
        return
    if not (separator := SEPARATORS.get(path.suffix.lower())):
        raise UserError(
            f"The predictions cannot be written as {path.suffix}. Give a name that ends in .csv or "
            ".tsv, which spreadsheets open too."
        )
    storage.check_target(path, separator.join(COLUMNS).encode())
    if not (path.exists() and path.stat().st_size):
        return
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        added = not OWN_HEADER.fullmatch(file.readline().strip().replace(separator, ","))
    if added or _recorded(path) not in ("", _digest(path)):
        raise UserError(
            f"{path} has been edited since it was written. Give another --out, or delete it first."
        )


def _record(path: Path) -> Path:
    """Where the digest of the table that was last written to `path` is kept."""
    return caches.cache_dir() / "tables" / hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]


def _recorded(path: Path) -> str:
    return _record(path).read_text() if _record(path).exists() else ""


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _cells(prediction: Prediction) -> dict[str, str]:
    row = {"path": str(prediction.path), "true_label": prediction.truth}
    for rank, (label, probability) in enumerate(prediction.ranked, 1):
        suffix = f"_{rank}" if rank > 1 else ""
        row |= {f"label{suffix}": label, f"probability{suffix}": f"{probability:.4f}"}
    if prediction.unknown:
        row |= {"closest_label": row["label"], "label": UNKNOWN, "probability": ""}
    row = {name: cells.as_cell(text) for name, text in (row | {"error": prediction.error}).items()}
    return row if prediction.anomaly is None else row | {"anomaly": f"{prediction.anomaly:.4f}"}
