"""Photos -> tokens, and the labelled ones as a table that can grow."""

import dataclasses
import functools
import hashlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from fsl_jax.data.readers.images import Source, UnreadableImage, levels_of, read_images
from fsl_jax.data.readers.levels import Levels, Range
from fsl_jax.errors import UserError, some
from fsl_jax.evaluation import inference
from fsl_jax.learners.base import Learner
from fsl_jax.model.network import Network
from fsl_jax.ops.resample import enlarge
from fsl_jax.runtime import precision
from fsl_jax.runtime.console import progress
from fsl_jax.types import Variables

MOST_CLASSES = 5000
MOST_BYTES = 4e9  # of the examples' tokens

Label = str | int | float
T = TypeVar("T")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def padded(rows: Sequence[np.ndarray] | np.ndarray, size: int) -> np.ndarray:
    """Every call gets one shape, so that none after the first compiles."""
    return np.take(rows, np.arange(size), 0, mode="clip")


def around_errors(
    function: Callable[[list[np.ndarray]], Iterable[T]], batch: list[np.ndarray | UnreadableImage]
) -> Iterator[T | UnreadableImage]:
    """Apply `function` to a batch's readable items, and keep the errors in their places."""
    good = [item for item in batch if isinstance(item, np.ndarray)]
    return in_places(function(good) if good else (), batch)


def in_places(
    results: Iterable[T], batch: list[np.ndarray | UnreadableImage]
) -> Iterator[T | UnreadableImage]:
    """The batch, with each readable item replaced by the next of the `results`."""
    remaining = iter(results)
    return (next(remaining) if isinstance(item, np.ndarray) else item for item in batch)


def read(
    network: Network, sources: Iterable[Source], levels: Levels | None = None
) -> Iterator[np.ndarray | UnreadableImage]:
    """Published weights get small photos at their own size, for `embed` to enlarge."""
    return read_images(sources, network.image_size, not network.model.encoder.enlarges, levels)


def _pixels(image: np.ndarray, size: int) -> np.ndarray:
    """The image at `size`, as floats: rounding it to bytes adds a texture that DINOv2 sees."""
    return image.astype(np.float32) if image.shape[:2] == (size, size) else enlarge(image, size)


def embed(
    network: Network, images: Iterable[np.ndarray | UnreadableImage]
) -> Iterator[np.ndarray | UnreadableImage]:
    """Each image's tokens [P, C], a batch at a time."""
    size = inference.images_per_call(network.model.encoder) * jax.device_count()

    blank = np.zeros((network.image_size, network.image_size, 3), np.float32)

    def filled(batch: list[np.ndarray | UnreadableImage]) -> tuple[Any, np.ndarray, np.ndarray]:
        pixels = [_pixels(x, network.image_size) for x in batch if isinstance(x, np.ndarray)]
        return batch, padded(pixels or [blank], size), np.arange(size, dtype=np.int32)

    batches = map(filled, batched(images, size))
    for batch, (tokens,) in inference.embed_batches(network.encoder, [None], batches):
        yield from in_places(tokens, batch)


def unadapted(network: Network, tokens: np.ndarray) -> np.ndarray:
    """The tokens [B, P, C] of the whole backbone. A learner's own are from halfway through it."""
    head, variables = network.head
    if not isinstance(head, Learner):
        return tokens
    size = inference.images_per_call(network.model.encoder)
    parts = [_finished(head, variables, padded(part, size)) for part in batched(tokens, size)]
    return np.concatenate(parts)[: len(tokens)]


@functools.partial(jax.jit, static_argnums=0)
@precision.exact
def _finished(head: Learner, variables: Variables, tokens: np.ndarray) -> Any:
    return head.apply(variables, tokens, method="unadapted")


def unit_vectors(tokens: np.ndarray) -> np.ndarray:
    """[B, P, C] -> [B, C]. Their dot products say how alike two photos are, whatever the head."""
    vectors = tokens.mean(1)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Sorted by label and then by a hash of the pixels, so their given order changes nothing."""

    tokens: np.ndarray  # [M, P, C], before the head's `prepare`
    labels: list[Any]
    digests: list[str]
    names: list[str]  # absolute paths, or for other images their place among those given
    ranges: dict[str, Range]  # black and white in those of more than 8 bits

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

    def plus(
        self, network: Network, sources: Sequence[Source], labels: Sequence[Label]
    ) -> "Examples":
        """These examples and new ones. A picture that its class already has is skipped."""
        _check_labels([*self.classes, *labels], len(labels), len(sources))
        known, fresh = set(zip(self.labels, self.digests, strict=True)), []
        faults: list[str] = []
        levels = levels_of(lambda: sources, self.ranges)

        def new_images(bar: Any) -> Iterator[np.ndarray]:
            for place, (source, image) in enumerate(
                zip(sources, read(network, sources, levels), strict=True)
            ):
                bar.update()
                name = name_of(source, place)
                if isinstance(image, UnreadableImage):
                    faults.append(f"{name} {image.reason}")
                    continue
                key = (labels[place], hashlib.sha256(image.tobytes()).hexdigest()[:24])
                if not faults and key not in known:  # after a fault, only look for others
                    known.add(key)
                    fresh.append((*key, name))
                    yield image

        tokens = list(self.tokens)
        with progress("examples", len(sources), "photo") as bar:
            for own in embed(network, new_images(bar)):
                tokens.append(own)
                _check_size(max(len(tokens), len(sources)), np.shape(tokens[-1]))
        if faults:
            raise UserError(f"Remove or replace these examples: {some(faults, 50)}.")
        rows = [*zip(self.labels, self.digests, self.names, strict=True), *fresh]
        order = sorted(range(len(rows)), key=rows.__getitem__)
        classes, digests, names = map(list, zip(*(rows[i] for i in order), strict=True))
        return Examples(np.stack([tokens[i] for i in order]), classes, digests, names, levels.known)


NO_EXAMPLES = Examples(np.empty((0, 0, 0), np.float32), [], [], [], {})


def name_of(source: Source, place: int) -> str:
    if isinstance(source, str | os.PathLike):
        return str(Path(source).absolute())
    return f"image {place}"


def _check_labels(labels: Sequence[Label], given: int, images: int) -> None:
    if given != images:
        raise UserError(f"There are {images:,} images and {given:,} labels. Give one for each.")
    classes = set(labels)
    if len({isinstance(label, str) for label in classes}) > 1:
        raise UserError("Some labels are text and some are numbers. Use one kind.")
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise UserError(
            f"A classifier needs from 2 to {MOST_CLASSES:,} classes, and these examples have "
            f"{len(classes):,}: {some(sorted(classes), 3)}."
        )


def _check_size(count: int, token_shape: tuple[int, ...]) -> None:
    if count > (most := int(MOST_BYTES / 4 / math.prod(token_shape))):
        raise UserError(
            f"With this model and head the limit is {most:,} examples, and there are {count:,}. "
            "Keep fewer, or choose a head that sees a photo as one vector."
        )
