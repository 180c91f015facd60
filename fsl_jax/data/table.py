"""A dataset in memory."""

import dataclasses
from typing import NamedTuple

import numpy as np

SPLITS = ("train", "val", "test")


class ClassIndex(NamedTuple):
    """Class n holds `counts[n]` rows from `starts[n]`, and the first `labeled[n]` have labels."""

    starts: np.ndarray
    counts: np.ndarray
    labeled: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Images grouped by class.

    A class's images are ordered by a hash of their pixels. So the order is the same whatever form
    the files had, and the first few of a class are a random sample of it.
    """

    name: str
    images: (
        np.ndarray
    )  # uint8 [rows, L, L, 3], RGB; usually a memory map. Or features [rows, P, C].
    classes: tuple[str, ...]
    counts: np.ndarray  # [classes]

    @property
    def labels(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.classes), dtype=np.int32), self.counts)

    def first_rows(self, per_class: int | np.ndarray) -> np.ndarray:
        """The rows of each class's first images."""
        rank = np.arange(len(self.images)) - np.repeat(self.index().starts, self.counts)
        limit = np.repeat(np.broadcast_to(per_class, self.counts.shape), self.counts)
        return np.flatnonzero(rank < limit).astype(np.int32)

    def index(self, labeled_fraction: float = 1.0) -> ClassIndex:
        return class_index(self.counts, labeled_fraction)


def class_index(counts: np.ndarray, labeled_fraction: float = 1.0) -> ClassIndex:
    columns = np.cumsum(counts) - counts, counts, np.rint(counts * labeled_fraction)
    return ClassIndex(*(np.asarray(column, np.int32) for column in columns))


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    splits: dict[str, Split]
    fingerprint: str  # of the pixels and their grouping; names and file forms do not count
    notes: tuple[str, ...] = ()  # what a user should know, such as duplicates across splits
    flawed: bool = False  # whether one of those keeps results from comparing with published ones

    @property
    def training_classes(self) -> tuple[str, ...]:
        """None in a dataset that is only tested, whose one split stands for all three."""
        train = self.splits["train"]
        return train.classes if train.name == "train" else ()

    @property
    def image_size(self) -> int:
        return self.splits["test"].images.shape[1]
