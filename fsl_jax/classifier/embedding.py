"""Photos -> what a network makes of them."""

import dataclasses
import functools
import hashlib
import itertools
import zlib
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, path_aware_map
from jax import Array

from fsl_jax import backbones
from fsl_jax.classifier import zoom
from fsl_jax.classifier.cache import Arrays, Cache
from fsl_jax.data.readers import images
from fsl_jax.data.readers.images import Source, UnreadableImage
from fsl_jax.data.readers.levels import Levels
from fsl_jax.evaluation import inference
from fsl_jax.learners.base import Learner
from fsl_jax.model.encoder import Encoder
from fsl_jax.model.network import Network
from fsl_jax.ops.resample import enlarge
from fsl_jax.runtime import parallel, precision
from fsl_jax.runtime.console import progress
from fsl_jax.runtime.overlap import overlapped
from fsl_jax.types import Variables

VERSION = 1  # raise it when the same weights give other features, so that cached ones go unused
LEAST_CHUNK, CALLS_PER_CHUNK = 64, 4  # a chunk of photos is looked up, embedded and kept at once


class Photo(NamedTuple):
    digest: str  # of its pixels, as the network gets them
    tokens: np.ndarray  # [P, C], before a head's `prepare`
    patches: np.ndarray  # int8 [G * G, D], row by row; only their directions count. G may be 0.


@dataclasses.dataclass(frozen=True, eq=False)
class Embedder:
    """A network, and how it looks at a photo.

    Attributes:
        network: Its encoder gives the tokens.
        closely: Also keep each photo's patches, and look again at an object that is small in it.
    """

    network: Network
    closely: bool = False

    def __call__(
        self,
        sources: Sequence[Source],
        levels: Levels | None = None,
        label: str = "embed",
        known: Mapping[str, Photo] = {},
        strict: bool = False,
    ) -> Iterator[Any]:
        """Each source's `Photo` or its `UnreadableImage`, in order.

        Args:
            sources: The photos.
            levels: Those of the photos' set.
            label: Of the progress bar.
            known: Photos that need no embedding, by digest.
            strict: After an error only look for others, and give None for each readable photo.
        """
        cache, size, failed = Cache(), max(LEAST_CHUNK, CALLS_PER_CHUNK * self._batch), False
        with progress(label, len(sources), "photo") as bar:
            read = zip(sources, self.read(sources, levels), strict=True)
            for chunk in itertools.batched(read, size):
                digests = [isinstance(x, np.ndarray) and self.digest_of(x) for _, x in chunk]
                failed |= strict and not all(digests)
                pairs = zip(digests, chunk, strict=True)
                new = {key: pair for key, pair in pairs if key and key not in known and not failed}
                bar.update(len(chunk) - len(new))
                photos = ChainMap(self._photos(new, levels, cache, bar), known)  # type: ignore[arg-type]
                for digest, (_, image) in zip(digests, chunk, strict=True):
                    yield photos.get(digest) if digest else image

    @staticmethod
    def digest_of(image: np.ndarray) -> str:
        return hashlib.sha256(image.tobytes()).hexdigest()[:24]

    def read(
        self, sources: Iterable[Source], levels: Levels | None
    ) -> Iterator[np.ndarray | UnreadableImage]:
        """Published weights get small photos at their own size, for `pixels` to enlarge."""
        return images.read_images(sources, self.network.image_size, not self._enlarges, levels)

    def pixels(self, image: np.ndarray) -> np.ndarray:
        """At the network's size, as floats: rounding to bytes adds a texture that DINOv2 sees."""
        size = self.network.image_size
        return image.astype(np.float32) if image.shape[:2] == (size, size) else enlarge(image, size)

    def _photos(
        self, read: Mapping[str, tuple[Source, Any]], levels: Levels | None, cache: Cache, bar: Any
    ) -> dict[str, Photo]:
        """Sources and their pixels -> photos, all by digest."""
        size, sides, keys = self.network.image_size, {}, {}
        for digest, (source, image) in read.items():
            if self.closely and zoom.may_help(*(both := images.sides(source)), size):
                sides[digest] = both
            keys[digest] = f"{self._digest} {digest} {image.shape} {sides.get(digest)}"
        # A user's own module may have been edited since, and have the same weights.
        keeps = not backbones.find_own(self.network.settings.backbone.name)
        found = cache.get(keys.values()) if keeps and keys else {}
        new, closer = [digest for digest in read if keys[digest] not in found], {}
        bar.update(len(read) - len(new))
        for digest, arrays in zip(new, self._run(read[own][1] for own in new), strict=True):
            found[keys[digest]] = arrays
            if digest in sides and (box := zoom.object_box(arrays["patches"], *sides[digest])):
                source = read[digest][0]
                closer[digest] = images.read_image(source, size, not self._enlarges, levels, box)
            bar.update()
        for digest, arrays in zip(closer, self._run(closer.values()), strict=True):
            whole = found[keys[digest]]
            whole["tokens"] = zoom.mixed(whole["tokens"], arrays["tokens"])
        cache.put({keys[digest]: found[keys[digest]] for digest in new if keeps})
        return {digest: Photo(digest, **found[key]) for digest, key in keys.items()}

    def _run(self, pictures: Iterable[np.ndarray]) -> Iterator[Arrays]:
        program = _program(self.network.model.encoder, self.closely)
        batches = itertools.batched(map(self.pixels, pictures), self._batch)
        shares = ((len(batch), parallel.divide(padded(batch, self._batch))) for batch in batches)
        if first := next(shares, None):  # if all is cached, the weights stay where they are
            results = overlapped(program, self._variables, itertools.chain([first], shares))
            for count, arrays in results:
                yield from ({k: np.array(x[i]) for k, x in arrays.items()} for i in range(count))

    @property
    def _enlarges(self) -> bool:
        return self.network.model.encoder.enlarges

    @property
    def _batch(self) -> int:
        return inference.images_per_call(self.network.model.encoder) * jax.device_count()

    @functools.cached_property
    def _variables(self) -> Variables:
        """A published network's kernels are rounded here, and not again for every photo."""
        network = self.network
        dtype = network.model.encoder.dtype if network.settings.backbone.architecture else None

        def rounded(path: tuple[Any, ...], x: np.ndarray) -> np.ndarray:
            return x.astype(dtype, copy=False) if dtype and path[-1] == "kernel" else x

        return parallel.replicate(path_aware_map(rounded, network.weights["encoder"]))

    @functools.cached_property
    def _digest(self) -> str:
        """Of all that decides a photo's features, but for the photo."""
        weights = sorted(flatten_dict(self.network.weights["encoder"]).items())
        sums = [(name, zlib.crc32(np.ascontiguousarray(x).data)) for name, x in weights]
        encoder = self.network.model.encoder
        parts = VERSION, self.closely, self.network.image_size, encoder, sums
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]

    def __reduce__(self) -> Any:
        return Embedder, (self.network, self.closely)


@functools.cache
def _program(encoder: Encoder, closely: bool) -> parallel.Mapped:
    def run(variables: Variables, pictures: Array) -> dict[str, Array]:
        tokens, noted = encoder.apply(variables, pictures, mutable="intermediates")
        if not closely:
            return parallel.gather({"tokens": tokens, "patches": jnp.int8(tokens[:, :0, :0])})
        # A transformer notes finer patches than its map. Of joined networks the last one counts.
        notes = flatten_dict(noted)
        patches = notes[max(notes, key=lambda path: (path[-1] == "detail", path))][0]
        patches = jax.lax.collapse(patches, 1, 3)
        largest = jnp.abs(patches).max(-1, keepdims=True).clip(min=1e-20)
        patches = jnp.int8(jnp.round(127 * patches / largest))
        return parallel.gather({"tokens": tokens, "patches": patches})

    return parallel.Mapped(run)


def padded(rows: Sequence[np.ndarray] | np.ndarray, size: int) -> np.ndarray:
    """Every call gets one shape, so that none after the first compiles."""
    return np.take(rows, np.arange(size), 0, mode="clip")


def unadapted(network: Network, tokens: np.ndarray) -> np.ndarray:
    """The tokens [B, P, C] of the whole backbone. A learner's own are from halfway through it."""
    head, variables = network.head
    if not isinstance(head, Learner):
        return tokens
    size = inference.images_per_call(network.model.encoder)
    parts = (padded(part, size) for part in itertools.batched(tokens, size))
    return np.concatenate([_finished(head, variables, part) for part in parts])[: len(tokens)]


@functools.partial(jax.jit, static_argnums=0)
@precision.exact
def _finished(head: Learner, variables: Variables, tokens: np.ndarray) -> Any:
    return head.apply(variables, tokens, method="unadapted")
