"""predictions.csv."""

import contextlib
import csv
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fsl_jax.classifier.storage import replacing

COLUMNS = ("path", "label", "probability")
START = ",".join(COLUMNS).encode()
UNKNOWN = "unknown"
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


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
    with (
        replacing(path) as partial,
        partial.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
        rows = csv.DictWriter(file, columns, extrasaction="ignore")
        rows.writeheader()
        yield lambda prediction: rows.writerow(_cells(prediction))


def _cells(prediction: Prediction) -> dict[str, str]:
    cells = {"path": str(prediction.path), "true_label": prediction.truth}
    for rank, (label, probability) in enumerate(prediction.ranked, 1):
        suffix = f"_{rank}" if rank > 1 else ""
        cells |= {f"label{suffix}": label, f"probability{suffix}": f"{probability:.4f}"}
    if prediction.unknown:
        cells |= {"closest_label": cells["label"], "label": UNKNOWN, "probability": ""}
    cells["error"] = prediction.error
    # A spreadsheet would run such a cell as a formula. After an apostrophe it is text.
    return {k: f"'{v}" if v.lstrip(" ").startswith(FORMULA_STARTS) else v for k, v in cells.items()}
