"""The labelled photos, as a table that can grow and shrink."""

import collections
import dataclasses
import functools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fsl_jax.classifier.embedding import Embedder, Photo
from fsl_jax.data.readers.images import Source, UnreadableImage, levels_of
from fsl_jax.data.readers.levels import Levels, Range
from fsl_jax.errors import UserError, some

MOST_CLASSES = 5000
MOST_BYTES = 4e9  # of the examples' tokens
MOST_PATCH_BYTES = 1e9  # past this none are kept: so many examples do well without
NO_PATCHES = np.empty((0, 0), np.int8)

Label = str | int | float


class Example(NamedTuple):
    label: Any
    name: str  # its absolute path, or for another image its place among those given
    photo: Photo


class Changes(NamedTuple):
    """What became of the photos that were given and made no new example."""

    repeated: int
    relabelled: int
    contested: list[str]  # the names of those that were given several labels at once

    def notes(self) -> list[str]:
        note = (
            f"These pictures have two labels at once, and neither is taken: {some(self.contested)}."
        )
        return [note] * bool(self.contested)


def unit_vectors(tokens: np.ndarray) -> np.ndarray:
    """[B, P, C] -> [B, C]. Their dot products say how alike two photos are, whatever the head."""
    return unit(tokens.mean(1))


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-6)


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Sorted by label and then by a hash of the pixels, so their given order changes nothing."""

    tokens: np.ndarray  # [M, P, C]
    patches: np.ndarray  # [M, G * G, D]
    labels: list[Any]
    digests: list[str]
    names: list[str]
    ranges: dict[str, Range]  # black and white in those of more than 8 bits

    @classmethod
    def of(cls, examples: Iterable[Example], ranges: Mapping[str, Range] = {}) -> Examples:
        if not (rows := sorted(examples, key=lambda row: (row.label, row.photo.digest))):
            return NO_EXAMPLES
        labels, names, photos = map(list, zip(*rows, strict=True))
        digests, tokens, patches = map(list, zip(*photos, strict=True))
        if not all(own.size for own in patches) or len(rows) * patches[0].size > MOST_PATCH_BYTES:
            patches = [NO_PATCHES] * len(rows)
        return cls(np.stack(tokens), np.stack(patches), labels, digests, names, dict(ranges))

    @property
    def rows(self) -> list[Example]:
        photos = map(Photo, self.digests, self.tokens, self.patches, strict=True)
        return list(map(Example, self.labels, self.names, photos, strict=True))

    @property
    def levels(self) -> Levels:
        """Queries are read as the examples were, so that none depends on the others."""
        return Levels(tuple, self.ranges)

    @functools.cached_property
    def classes(self) -> list[Any]:
        return list(dict.fromkeys(self.labels))

    @functools.cached_property
    def indices(self) -> np.ndarray:
        """Each example's class: [M]."""
        return np.unique(self.labels, return_inverse=True)[1]

    @functools.cached_property
    def members(self) -> list[np.ndarray]:
        """Each class's rows."""
        return np.split(np.arange(len(self.labels)), np.cumsum(np.bincount(self.indices))[:-1])

    @functools.cached_property
    def vectors(self) -> np.ndarray:
        return unit_vectors(self.tokens)

    @functools.cached_property
    def label_of(self) -> dict[str, Any]:
        """By the photo's digest. A file of format 1 may give a photo two labels, and then none."""
        counts, pairs = (
            collections.Counter(self.digests),
            zip(self.digests, self.labels, strict=True),
        )
        return {digest: label for digest, label in pairs if counts[digest] == 1}

    def spread(self, count: int) -> np.ndarray:
        """Up to `count` rows: the first of every class, then the second, and so on."""
        ranks = np.concatenate([np.arange(len(rows)) for rows in self.members])
        return np.sort(np.lexsort((np.array(self.digests), ranks))[:count])

    def plus(
        self, embedder: Embedder, sources: Sequence[Source], labels: Sequence[Label]
    ) -> tuple[Examples, Changes]:
        """These examples and new ones. A photo has one label, and a later one replaces it."""
        if len(labels) != len(sources):
            raise UserError(
                f"There are {len(sources):,} images and {len(labels):,} labels. Give one for each."
            )
        _check_size(len(sources), embedder.network.token_shape)
        levels = levels_of(lambda: sources, self.ranges)
        old, given = self.rows, collections.defaultdict(list)
        known = {row.photo.digest: row.photo for row in old}
        faults: list[str] = []
        for place, photo in enumerate(embedder(sources, levels, "examples", known, strict=True)):
            name = name_of(sources[place], place)
            if isinstance(photo, UnreadableImage):
                faults.append(f"{name} {photo.reason}")
            elif photo:
                if place * photo.patches.size > MOST_PATCH_BYTES:
                    photo = photo._replace(patches=NO_PATCHES)
                given[photo.digest].append(Example(labels[place], name, photo))
        if faults:
            raise UserError(f"Remove or replace these examples: {some(faults, 50)}.")
        new = {key: own[0] for key, own in given.items() if len({x.label for x in own}) == 1}
        contested = [row.name for key, own in given.items() if key not in new for row in own]
        relabelled = sum(self.label_of.get(key, row.label) != row.label for key, row in new.items())
        rows = [*(row for row in old if row.photo.digest not in new), *new.values()]
        _check_size(len(rows), embedder.network.token_shape)
        repeated = len(sources) - len(new.keys() - known.keys()) - relabelled - len(contested)
        return Examples.of(rows, levels.known), Changes(
            repeated, relabelled, [*dict.fromkeys(contested)]
        )

    def without(self, rows: Iterable[int]) -> Examples:
        gone = set(rows)
        return Examples.of((row for i, row in enumerate(self.rows) if i not in gone), self.ranges)

    def find(self, embedder: Embedder, sources: Sequence[Source]) -> list[int]:
        """The rows of these photos. A path may be a folder, or a file that is gone."""
        found, every = [], enumerate(map(Path, self.names))
        paths = {
            row: path.parent.resolve() / path.name for row, path in every if path.is_absolute()
        }
        for place, image in enumerate(embedder.read(sources, self.levels)):
            name = name_of(sources[place], place)
            digest = isinstance(image, np.ndarray) and embedder.digest_of(image)
            rows = [row for row, own in enumerate(self.digests) if own == digest]
            if not rows and isinstance(source := sources[place], str | os.PathLike) and source:
                path = Path(source).resolve()
                rows = [row for row, own in paths.items() if own.is_relative_to(path)]
            if not rows:
                raise UserError(f"{name} is not among the examples.")
            found += rows
        return found


NO_EXAMPLES = Examples(
    np.empty((0, 1, 1), np.float32), np.empty((0, 0, 0), np.int8), [], [], [], {}
)


def name_of(source: Source, place: int) -> str:
    if isinstance(source, str | os.PathLike):
        return str(Path(source).absolute())
    return f"image {place}"


def check_classes(labels: Sequence[Label]) -> None:
    classes = set(labels)
    if len({isinstance(label, str) for label in classes}) > 1:
        raise UserError("Some labels are text and some are numbers. Use one kind.")
    if len(classes) > MOST_CLASSES:
        raise UserError(
            f"A classifier takes up to {MOST_CLASSES:,} classes, and these are "
            f"{len(classes):,}: {some(sorted(classes), 3)}."
        )


def _check_size(count: int, token_shape: tuple[int, ...]) -> None:
    if count > (most := int(MOST_BYTES / 4 / math.prod(token_shape))):
        raise UserError(
            f"With this model and head the limit is {most:,} examples, and there are {count:,}. "
            "Keep fewer, or choose a head that sees a photo as one vector."
        )
