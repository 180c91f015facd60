"""Embed each image once, and score queries in chunks. Evaluation and prediction share this."""

import functools
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fsl_jax.data.augment import CORRUPTIONS
from fsl_jax.data.feed import row_bytes
from fsl_jax.errors import UserError, naming
from fsl_jax.heads.base import CentredHead, Figure, Head, State, fitted, without_absent
from fsl_jax.model.encoder import Encoder, Given
from fsl_jax.runtime import caches, devices, parallel
from fsl_jax.runtime.console import progress
from fsl_jax.runtime.overlap import overlapped
from fsl_jax.transductive.self_training import self_train
from fsl_jax.types import Bound, Prepared, Scores, Support

LARGEST_CHUNK_BYTES = 2**28
IMAGES_FOR_MEAN = 2048


def embed(
    encoder: Bound,
    heads: Sequence[Bound | None],
    images: np.ndarray,
    rows: np.ndarray | None = None,
    corruption: str = "",
    resident_bytes: float = math.inf,
) -> list[Any]:
    """For each head, a table of what it prepares from `images[rows]`; for None, of plain tokens.

    A table larger than its share of `resident_bytes` is a memory map of a temporary file.
    """
    rows = np.arange(len(images), dtype=np.int32) if rows is None else rows
    batch = _even_batch(len(rows), images_per_call(encoder.module) * jax.device_count())
    starts = range(0, len(rows), batch)
    taken = (rows.take(np.arange(start, start + batch), mode="clip") for start in starts)
    batches = ((start, images, own) for start, own in zip(starts, taken, strict=True))
    tables: list[Any] = []
    with progress("embed", len(rows), "image") as bar:
        for start, ready in embed_batches(encoder, heads, batches, corruption):
            count = min(batch, len(rows) - start)
            tables = tables or [_table(len(rows), t, resident_bytes / len(heads)) for t in ready]
            for table, tokens in zip(*map(jax.tree.leaves, (tables, ready)), strict=True):
                table[start : start + count] = tokens[:count]
            bar.update(count)
    return tables


def embed_batches[T](
    encoder: Bound,
    heads: Sequence[Bound | None],
    batches: Iterable[tuple[T, np.ndarray, np.ndarray]],
    corruption: str = "",
) -> Iterator[tuple[T, list[Prepared]]]:
    """Each (label, images, rows) -> (label, each head's tokens of `images[rows]`)."""
    run = _embedder(encoder.module, tuple(head and head.module for head in heads), corruption)
    variables = parallel.replicate((encoder.variables, [head and head.variables for head in heads]))
    divided = ((label, images, parallel.divide(rows)) for label, images, rows in batches)
    shares = ((label, (images[mine], mine)) for label, images, mine in divided)
    return overlapped(run, variables, shares)


def with_training_mean(encoder: Bound, head: Bound, images: np.ndarray) -> Bound:
    """A `CentredHead` centred on an even sample of the training images; any other as it is."""
    if not isinstance(head.module, CentredHead):
        return head
    rows = np.linspace(0, len(images) - 1, min(len(images), IMAGES_FOR_MEAN), dtype=np.int32)
    (tokens,) = embed(encoder, [None], images, rows)
    mean = tokens.mean((0, 1), dtype=np.float32)
    return Bound(head.module, {**head.variables, "training": {"mean": mean}})


def images_per_call(encoder: Encoder) -> int:
    if isinstance(encoder, Given):
        return max(devices.working_bytes() // (64 * math.prod(encoder.shape)), 1)
    views = sum(grid * grid for grid in encoder.grids) if encoder.kind == "pyramid" else 1
    first_layer_bytes = views * encoder.size**2 * 64 * 4
    return max(devices.working_bytes() // first_layer_bytes, 1)


def _even_batch(count: int, most: int) -> int:
    """The batch size up to `most` that leaves the least padding in as few calls."""
    return math.ceil(count / math.ceil(count / most))


def _table(rows: int, like: Prepared, resident_bytes: float) -> Any:
    if (size := rows * row_bytes(like)) <= resident_bytes:
        return jax.tree.map(lambda x: np.empty((rows, *x.shape[1:]), x.dtype), like)
    folder = caches.writable(caches.cache_dir()) or Path(tempfile.gettempdir())
    # A map of a file that the disk cannot hold would crash the process on a later write.
    caches.check_disk(folder, size, f"Keeping the features of {rows:,} images")

    def mapped(x: Array) -> np.ndarray:
        with naming(folder), tempfile.TemporaryFile(dir=folder) as file:
            return np.memmap(file, x.dtype, "w+", shape=(rows, *x.shape[1:]))

    return jax.tree.map(mapped, like)


@functools.cache
def _embedder(encoder: Encoder, heads: tuple[Head | None, ...], corruption: str) -> Any:
    def run(variables: Any, share: tuple[Array, Array]) -> list[Prepared]:
        (encoder_variables, head_variables), (images, rows) = variables, share
        if corruption:
            keys = jax.vmap(lambda row: jax.random.fold_in(jax.random.key(0), row))(rows)
            images = jax.vmap(CORRUPTIONS[corruption])(images.astype(jnp.float32), keys)
        tokens = encoder.apply(encoder_variables, images)
        return parallel.gather(
            [
                head.apply(own, tokens, method="prepare") if head else tokens
                for head, own in zip(heads, head_variables, strict=True)
            ]
        )

    return parallel.Mapped(run)


def score(head: Bound, support: Support, query: Prepared, self_training: bool = False) -> Scores:
    """One episode's scores from prepared tokens, in bounded memory. Call it under jit."""

    def once(support: Support, query: Prepared) -> Scores:
        return score_fitted(head, fit(head, support), support.mask, query)

    return self_train(once, support, query) if self_training else once(support, query)


def guesses(
    head: Bound, support: Support, query: Prepared, self_training: bool
) -> tuple[Array, Array]:
    """Each query's class, or -1 if its logits are no numbers, and the share of patches kept."""
    logits, extras = score(head, support, query, self_training)
    guess = jnp.where(are_numbers(logits), logits.argmax(-1), -1)
    return guess, jnp.mean(extras.get(Figure.PATCHES.value, 1.0))


def fit(head: Bound, support: Support) -> State:
    return head.module.apply(head.variables, support, method=fitted)


def score_fitted(head: Bound, state: State, mask: Array, query: Prepared) -> Scores:
    """As `score`, for a support that has this `mask` and has been fitted."""
    apply = functools.partial(head.module.apply, head.variables, state)
    most = max(LARGEST_CHUNK_BYTES // pairwise_bytes(mask.shape), 1)
    logits, extras = apply(query) if head.module.transductive else _in_chunks(apply, query, most)
    return Scores(without_absent(logits, mask.any((1, 2))), extras)


def are_numbers(logits: Any) -> Any:
    """[Q, N] -> [Q]. Minus infinity may rule a class out, but not all of them."""
    return (logits < np.inf).all(-1) & (logits > -np.inf).any(-1)


def check_numbers(head: Head, are_numbers: np.ndarray) -> None:
    if not are_numbers.all():
        raise UserError(
            f"{type(head).__name__} gave logits that are not numbers (NaN or infinite), for "
            f"{1 - are_numbers.mean():.0%} of a batch's queries. Look for a division by zero or an "
            "overflow in the head or the backbone."
        )


def pairwise_bytes(support_shape: Sequence[int]) -> int:
    """One query's similarities to every support position, which is what heads hold most of."""
    ways, slots, positions = support_shape[:3]
    return 4 * ways * slots * positions**2


def _in_chunks(apply: Callable[[Prepared], Scores], query: Prepared, most: int) -> Scores:
    """Chunk the queries, never the classes: a head may look across all classes."""
    count = len(jax.tree.leaves(query)[0])
    if (size := _even_batch(count, most)) == count:
        return apply(query)
    rows = np.arange(math.ceil(count / size) * size).clip(max=count - 1).reshape(-1, size)
    scores = lax.map(apply, jax.tree.map(lambda x: x[rows], query))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:count], scores)
