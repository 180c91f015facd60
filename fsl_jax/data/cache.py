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

from fsl_jax.data.readers.images import UnreadableImage, class_name, read_images
from fsl_jax.data.readers.listing import Listing, Row
from fsl_jax.data.table import Dataset, Split
from fsl_jax.errors import UserError, some
from fsl_jax.runtime import caches
from fsl_jax.runtime.console import progress, say

FORMAT = 1  # raise it whenever the same files would give another table
MOST_NAMED = 50  # bad images in a message; a file names the rest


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

    def __init__(self, name: str, size: int, skip_unreadable: bool, identity: object) -> None:
        self.name, self.size, self.skip_unreadable = name, size, skip_unreadable
        self.folder = caches.cache_dir() / "data" / f"{name}-{digest([size, identity])}"
        self.scratch = self.folder / "scratch"

    def load(self, stamp: str, read: Callable[[], Listing]) -> Dataset:
        """The cached dataset. If `stamp`, the files' state, has changed, `read` decodes it anew."""
        with locked(self.folder):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                index = json.loads((self.folder / "index.json").read_bytes())
                fresh = (index["format"], index["stamp"]) == (FORMAT, stamp)
                if fresh and (self.skip_unreadable or not index["skipped"]):
                    return self._open(index)
            self._clear()
            try:
                self.scratch.mkdir()
                index = {"format": FORMAT, "stamp": stamp} | self._write(read())
            except BaseException:
                self._clear()
                raise
            shutil.rmtree(self.scratch, ignore_errors=True)
            (self.folder / "index.json").write_text(json.dumps(index))
            return self._open(index)

    def _clear(self) -> None:
        # Unlinked, never overwritten: a running job may have the old images mapped.
        for name in ("index.json", "images"):
            (self.folder / name).unlink(missing_ok=True)
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _open(self, index: dict[str, Any]) -> Dataset:
        rows = sum(sum(classes.values()) for classes in index["splits"].values())
        shape = (rows, self.size, self.size, 3)
        images, splits = np.memmap(self.folder / "images", np.uint8, "r", shape=shape), {}
        for name, classes in index["splits"].items():
            counts = np.array(list(classes.values()), np.int64)
            splits[name] = Split(name, images[: counts.sum()], tuple(classes), counts)
            images = images[counts.sum() :]  # type: ignore[assignment]
        return Dataset(self.name, splits, index["fingerprint"], tuple(index["notes"]))

    def _write(self, listing: Listing) -> dict[str, Any]:
        faults, repeats = listing.faults, _Repeats()
        self._check(faults)
        total = sum(len(rows) for classes in listing.splits.values() for rows in classes.values())
        caches.check_disk(self.folder, total * self.size**2 * 3, f"Decoding {total:,} images")
        with (self.folder / "images").open("wb") as file, progress("decode", total, "image") as bar:
            splits, fingerprint = self._decode(listing, file, bar, repeats)
            self._check(faults)
            file.flush()
            os.fsync(file.fileno())
        notes = listing.notes + repeats.notes()
        if faults:
            notes.append(f"Unreadable images were skipped:\n{self._name_all(faults)}")
        return {
            "splits": splits,
            "fingerprint": fingerprint,
            "skipped": len(faults),
            "notes": [class_name(note.replace(f"{self.scratch}/", "")) for note in notes],
        }

    def _decode(
        self, listing: Listing, file: IO[bytes], bar: Any, repeats: "_Repeats"
    ) -> tuple[dict[str, dict[str, int]], str]:
        """Write the table, holding one class at a time. -> Images per class, and a fingerprint."""
        fingerprint, splits = hashlib.sha256(), {}
        for split, classes in listing.splits.items():
            counts: dict[str, int] = {}
            rows = itertools.chain.from_iterable(classes[name] for name in sorted(classes))
            sources = (row.fetch(row.number) if isinstance(row, Row) else row for row in rows)
            decoded = read_images(sources, self.size)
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
        lines = [class_name(fault.replace(f"{self.scratch}/", "")) for fault in faults]
        if len(lines) > MOST_NAMED:
            (path := self.folder / "unreadable.txt").write_text("\n".join(lines) + "\n", "utf-8")
            lines[10:] = [f"All {len(lines):,} are listed in {path}"]
        return "\n".join(f"  {line}" for line in lines)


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
        ]
