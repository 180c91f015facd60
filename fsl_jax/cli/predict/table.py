"""predictions.csv."""

import contextlib
import csv
import dataclasses
import hashlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fsl_jax.classifier import storage
from fsl_jax.data.readers.cells import as_cell
from fsl_jax.errors import UserError
from fsl_jax.runtime import caches
from fsl_jax.runtime.console import say

COLUMNS = ("path", "label", "probability")
START = ",".join(COLUMNS).encode()
OWN_HEADER = re.compile(r"path(,((closest_|true_)?label|probability)(_\d+)?)+(,error)?")
UNKNOWN = "unknown"


@dataclasses.dataclass(frozen=True)
class Prediction:
    """One photo's result, as it is shown."""

    path: Path
    ranked: Sequence[tuple[str, float]] = ()  # labels and probabilities; empty after an error
    unknown: bool = False
    truth: str = ""  # from its folder's name, if that is a class
    error: str = ""

    @property
    def label(self) -> str:
        return UNKNOWN if self.unknown else self.ranked[0][0] if self.ranked else ""

    @property
    def wrong(self) -> bool:
        return bool(self.truth and self.ranked and self.label != self.truth)


@contextlib.contextmanager
def writer(
    path: Path, top_k: int, unknown: bool, truth: bool, plain_ascii: bool
) -> Iterator[Callable[[Prediction], None]]:
    """Writes a row at a time. Excel needs a byte-order mark to read anything beyond ASCII."""
    columns = [*COLUMNS]
    columns += [f"{name}_{rank}" for rank in range(2, top_k + 1) for name in COLUMNS[1:]]
    columns += ["closest_label"] * unknown + ["true_label"] * truth + ["error"]
    encoding = "utf-8" if plain_ascii else "utf-8-sig"
    with storage.replacing(path) as partial:
        with partial.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            rows = csv.DictWriter(file, columns, extrasaction="ignore")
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


def check_target(path: Path) -> None:
    """Refuse to replace a table that has been corrected or added to since it was written."""
    storage.check_target(path, START)
    if not (path.exists() and path.stat().st_size):
        return
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        added = not OWN_HEADER.fullmatch(file.readline().strip())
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
    cells = {"path": str(prediction.path), "true_label": prediction.truth}
    for rank, (label, probability) in enumerate(prediction.ranked, 1):
        suffix = f"_{rank}" if rank > 1 else ""
        cells |= {f"label{suffix}": label, f"probability{suffix}": f"{probability:.4f}"}
    if prediction.unknown:
        cells |= {"closest_label": cells["label"], "label": UNKNOWN, "probability": ""}
    cells["error"] = prediction.error
    return {name: as_cell(text) for name, text in cells.items()}
