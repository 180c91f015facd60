"""A listing -> its table on disk, decoded once and memory-mapped from then on.

An entry is `images`, the rows of all splits, and `index.json`. The index is written last, so an
entry whose writer was killed counts as absent.
"""

import collections
import contextlib
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np

from fsl_jax.data.readers.images import (
    Source,
    UnreadableImage,
    levels_of,
    read_images,
    sides,
)
from fsl_jax.data.readers.listing import Listing, Row
from fsl_jax.data.readers.names import class_name
from fsl_jax.data.settings import DataSettings
from fsl_jax.data.table import SPLITS, Dataset, Split
from fsl_jax.errors import UserError, naming, some
from fsl_jax.runtime import caches
from fsl_jax.runtime.console import progress, say

FORMAT = 2  # raise it whenever the same files would give another table
MOST_NAMED = 50  # bad images in a message; a file names the rest
USUAL_LEAK = 0.001  # the share of images that may be in two splits; CIFAR-FS itself has 15
SAMPLED_SIZES = 50


def digest(parts: Iterable[object]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(f"{part!a}\n".encode())
    return total.hexdigest()[:16]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One process fills a folder while others wait. The kernel frees a killed one's lock."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        held = lock.acquire(timeout=2)
    except filelock.Timeout:
        say(f"Waiting for another process, which is preparing {folder}")
        held = lock.acquire()
    with held:
        yield


class Entry:
    """The place of one dataset, read in one way. When its files change it is replaced."""

    def __init__(self, data: DataSettings, identity: object) -> None:
        self.name, self.skip_unreadable = data.name, data.skip_unreadable
        self.sizes = data.image_size, max(data.image_size, data.max_image_size)
        self.folder = caches.cache_dir() / "data" / f"{self.name}-{digest([self.sizes, identity])}"
        self.scratch = self.folder / "scratch"

    def load(self, stamp: str, read: Callable[[], Listing]) -> Dataset:
        """The cached dataset. If `stamp`, the files' state, has changed, `read` decodes it anew."""
        if dataset := self._cached(stamp):  # without a lock, which a read-only cache would refuse
            return dataset
        with locked(self.folder), naming(self.folder):
            if dataset := self._cached(stamp):
                return dataset
            self._clear()
            try:
                self.scratch.mkdir()
                index = {"format": FORMAT, "stamp": stamp} | self._write(read())
            except BaseException as error:
                self._clear()
                if isinstance(error, UserError):
                    raise UserError(self._plain(str(error))) from error
                raise
            shutil.rmtree(self.scratch, ignore_errors=True)
            (self.folder / "index.json").write_text(json.dumps(index))
            return self._open(index)

    def _cached(self, stamp: str) -> Dataset | None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            index = json.loads(text := (self.folder / "index.json").read_bytes())
            fresh = (index["format"], index["stamp"]) == (FORMAT, stamp)
            if fresh and (self.skip_unreadable or not index["skipped"]):
                dataset = self._open(index)
                if text == (self.folder / "index.json").read_bytes():  # not replaced meanwhile
                    return dataset
        return None

    def _plain(self, text: str) -> str:
        """With the files of an archive named as the archive names them."""
        return class_name(
            text.replace(f"{self.scratch}/unpacked/", "").replace(f"{self.scratch}/", "")
        )

    def _clear(self) -> None:
        # Unlinked, never overwritten: a running job may have the old images mapped.
        for name in ("index.json", "images"):
            (self.folder / name).unlink(missing_ok=True)
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _open(self, index: dict[str, Any]) -> Dataset:
        rows = sum(sum(classes.values()) for classes in index["splits"].values())
        shape = (rows, index["size"], index["size"], 3)
        images, splits = np.memmap(self.folder / "images", np.uint8, "r", shape=shape), {}
        for name, classes in index["splits"].items():
            counts = np.array(list(classes.values()), np.int64)
            splits[name] = Split(name, images[: counts.sum()], tuple(classes), counts)
            images = images[counts.sum() :]  # type: ignore[assignment]
        splits = {name: splits.get(name, splits["test"]) for name in SPLITS}  # if it is only tested
        notes, flawed = tuple(index["notes"]), index["flawed"]
        return Dataset(self.name, splits, index["fingerprint"], notes, flawed)

    def _write(self, listing: Listing) -> dict[str, Any]:
        faults, repeats = listing.faults, _Repeats()
        self._check(faults)
        total, size = sum(1 for _ in _rows(listing)), self._size(listing)
        caches.check_disk(self.folder, total * size**2 * 3, f"Decoding {total:,} images")
        path = self.folder / "images"
        with naming(path), path.open("wb") as file, progress("decode", total, "image") as bar:
            splits, fingerprint = self._decode(listing, size, file, bar, repeats)
            self._check(faults)
            file.flush()
            os.fsync(file.fileno())
        notes = listing.notes + repeats.notes()
        if faults:
            notes.append(f"Unreadable images were skipped:\n{self._name_all(faults)}")
        return {
            "splits": splits,
            "size": size,
            "fingerprint": fingerprint,
            "skipped": len(faults),
            "notes": [self._plain(note.replace(f"{listing.root}/", "")) for note in notes],
            "flawed": listing.flawed
            or max(len(repeats.pairs[True]), len(faults)) > USUAL_LEAK * total,
        }

    def _size(self, listing: Listing) -> int:
        """The side of the table's images: that of a typical file, as far as the options allow."""
        least, most = self.sizes
        if least == most:
            return least
        rows = list(_rows(listing))
        sample = map(_source, rows[:: max(len(rows) // SAMPLED_SIZES, 1)])
        return int(np.clip(np.median([min(sides(file)) for file in sample]), least, most))

    def _decode(
        self, listing: Listing, size: int, file: IO[bytes], bar: Any, repeats: _Repeats
    ) -> tuple[dict[str, dict[str, int]], str]:
        """Write the table, holding one class at a time. -> Images per class, and a fingerprint."""
        fingerprint, splits = hashlib.sha256(), {}
        levels = levels_of(lambda: map(_source, _rows(listing)))
        for split, classes in listing.splits.items():
            counts: dict[str, int] = {}
            rows = itertools.chain.from_iterable(classes[name] for name in sorted(classes))
            decoded = read_images(map(_source, rows), size, levels=levels)
            for name in sorted(classes):
                good = []
                for row, image in zip(classes[name], decoded, strict=False):
                    bar.update()
                    if isinstance(image, UnreadableImage):
                        listing.faults.append(f"{row} {image.reason}.")
                    else:
                        pixels = image.tobytes()
                        good.append((hashlib.sha256(pixels).digest(), pixels, row))
                good.sort(key=lambda image: image[0])
                for _, pixels, _ in good:
                    file.write(pixels)
                    fingerprint.update(pixels)
                if good:
                    counts[name] = len(good)
                    repeats.add(split, name, [(key, row) for key, _, row in good])
            if not counts and self.skip_unreadable:
                raise UserError(f"No {split} image can be read:\n{self._name_all(listing.faults)}")
            fingerprint.update(np.array(list(counts.values()), "<i8").tobytes())
            splits[split] = counts
        return splits, fingerprint.hexdigest()[:16]

    def _check(self, faults: list[str]) -> None:
        if faults and not self.skip_unreadable:
            raise UserError(
                f"{len(faults):,} of the images cannot be read:\n{self._name_all(faults)}\n"
                "Repair or remove them, or set --config.data.skip_unreadable."
            )

    def _name_all(self, faults: list[str]) -> str:
        lines = list(map(self._plain, faults))
        if len(lines) > MOST_NAMED:
            (path := self.folder / "unreadable.txt").write_text("\n".join(lines) + "\n", "utf-8")
            lines[10:] = [f"All {len(lines):,} are listed in {path}"]
        return "\n".join(f"  {line}" for line in lines)


def _rows(listing: Listing) -> Iterator[str | Row]:
    return (row for classes in listing.splits.values() for own in classes.values() for row in own)


def _source(row: str | Row) -> Source:
    return row.fetch(row.number) if isinstance(row, Row) else row


class _Repeats:
    """Finds pictures that occur twice, and classes that are in two splits under two names."""

    def __init__(self) -> None:
        self.images: dict[bytes, tuple[str, str]] = {}
        self.classes: dict[str, tuple[str, str]] = {}
        self.pairs: dict[bool, list[str]] = collections.defaultdict(list)  # by: across splits

    def add(self, split: str, name: str, images: list[tuple[bytes, str | Row]]) -> None:
        other = self.classes.setdefault(digest(key for key, _ in images), (split, name))
        if other[0] != split:
            raise UserError(
                f"The {other[0]} class {other[1]} and the {split} class {name} hold the very same "
                "images. Few-shot tests need unseen classes: remove one of the two."
            )
        one_of_class = f"one of {name}"
        for key, row in images:
            called = row if isinstance(row, str) else one_of_class
            if earlier := self.images.get(key):
                self.pairs[earlier[0] != split].append(f"{earlier[1]} = {called}")
            else:
                self.images[key] = split, called

    def notes(self) -> list[str]:
        where = {True: "in two splits", False: "within a split"}
        return [
            f"Duplicate images {where[across]} ({len(pairs):,}): {some(pairs, 3 if across else 1)}."
            for across, pairs in sorted(self.pairs.items(), reverse=True)
            if pairs
        ]
