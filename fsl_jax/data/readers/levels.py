"""Pictures of more than 8 bits -> 8 bits.

Such files rarely fill their range: a 12-bit sensor's values lie in a 16-bit file. So black and
white are measured, once for a whole set, which keeps the brightness of its pictures comparable.
"""

import math
import threading
from collections.abc import Callable, Iterable, Mapping

import numpy as np

Range = tuple[float, float]  # the values of black and of white

WHOLE: dict[str, Range] = {"integers": (0, 65_535), "floats": (0, 1)}
HOT_PIXELS = 0.001  # this share of a picture may lie outside its range


class Levels:
    """The ranges of a set's integers and floats. Any not `known` are measured when first needed."""

    def __init__(
        self, pictures: Callable[[], Iterable[np.ndarray]], known: Mapping[str, Range] | None = None
    ) -> None:
        self.known, self._pictures, self._lock = dict(known or {}), pictures, threading.Lock()

    def of(self, values: np.ndarray) -> Range:
        """A picture of a kind that the set lacks has a range of its own."""
        with self._lock:
            if _kind(values) not in self.known:
                self.known = measure(self._pictures()) | self.known
                self._pictures = tuple
        return (self.known if _kind(values) in self.known else measure([values]))[_kind(values)]

    def to_bytes(self, values: np.ndarray) -> np.ndarray:
        black, white = self.of(values)
        inside = np.nan_to_num(values.astype(np.float32)).clip(black, white)
        return np.rint((inside - black) * (255 / (white - black))).astype(np.uint8)


def measure(pictures: Iterable[np.ndarray]) -> dict[str, Range]:
    extremes: dict[str, Range] = {}
    for values in pictures:
        sample = np.nan_to_num(values.ravel()[:: values.size // 2**18 | 1], posinf=0, neginf=0)
        sample = _without_markers(sample)
        low, high = np.quantile(sample, [HOT_PIXELS, 1 - HOT_PIXELS], method="nearest").tolist()
        if low == high:  # the few others are all that there is to see
            low, high = float(sample.min()), float(sample.max())
        lowest, highest = extremes.get(_kind(values), (low, high))
        extremes[_kind(values)] = min(low, lowest), max(high, highest)
    return {kind: _rounded(*both) for kind, both in extremes.items()}


def _without_markers(values: np.ndarray) -> np.ndarray:
    """One value far beyond all others, such as -9999, marks missing data or an overlay."""
    distinct = np.unique(values).astype(float)
    if len(distinct) < 16:
        return values
    span = distinct[-2] - distinct[1]
    low = distinct[int(distinct[0] < 0 and distinct[1] - distinct[0] > 3 * span)]
    high = distinct[-1 - int(distinct[-1] - distinct[-2] > 3 * span)]
    return values[(values >= low) & (values <= high)]


def _kind(values: np.ndarray) -> str:
    return "floats" if values.dtype.kind == "f" else "integers"


def _rounded(low: float, high: float) -> Range:
    """From 0 to the top of the fewest bits that hold the values, which further pictures share."""
    margin = (high - low) / 8
    if margin and (low < 0 or low > 0.75 * high):  # such as a scan's units, or kelvins
        return low - margin, high + margin
    if high <= 0.125:
        return 0, (2.0 ** math.ceil(math.log2(high)) if high > 0 else 1)
    bits = max(math.ceil(math.log2(high + 1) - 0.05), 1)  # a little above 1 or 255 is clipped
    return 0, 2 ** (max(bits, 8) if bits > 5 else bits) - 1
