"""What networks have made of photos, kept on disk, so that no photo is embedded twice."""

import contextlib
import math
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import safetensors.numpy

from fsl_jax.errors import UserError
from fsl_jax.runtime import caches

LIMIT, GIGABYTES = "FSL_JAX_EMBEDDINGS_GB", 4
WAIT_SECONDS = 10  # for another process that is writing
TABLES = """
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, arrays BLOB);
CREATE TABLE IF NOT EXISTS uses (key TEXT PRIMARY KEY, time REAL);
CREATE INDEX IF NOT EXISTS by_time ON uses (time);
"""
SELECT = "SELECT arrays FROM entries WHERE key = ?"

Arrays = dict[str, np.ndarray]


class Cache:
    """One pass over some photos. To make room it drops what was last used before that pass.

    So a folder that is larger than the limit keeps its first part, and does not chase its own tail.
    A cache that cannot be used, as on a full or read-only disk, counts as empty.
    """

    def __init__(self) -> None:
        self._began, self._most_bytes = time.time(), _limit()
        self._file = caches.cache_dir() / "embeddings" / "photos.sqlite"

    def get(self, keys: Iterable[str]) -> dict[str, Arrays]:
        found: dict[str, Arrays] = {}
        with self._unless_unusable():
            if self._most_bytes:
                with self._transaction() as database:
                    for key in keys:
                        if row := database.execute(SELECT, [key]).fetchone():
                            found[key] = safetensors.numpy.load(row[0])
                    self._note_use(database, found)
        return found

    def put(self, entries: Mapping[str, Arrays]) -> None:
        with self._unless_unusable():
            if self._most_bytes and entries:
                with self._transaction() as database:
                    for key, arrays in entries.items():
                        blob = safetensors.numpy.save(arrays)
                        if not self._make_room(database, len(blob)):
                            break
                        database.execute("REPLACE INTO entries VALUES (?, ?)", [key, blob])
                        self._note_use(database, [key])

    def _note_use(self, database: sqlite3.Connection, keys: Iterable[str]) -> None:
        database.executemany("REPLACE INTO uses VALUES (?, ?)", [(k, time.time()) for k in keys])

    def _make_room(self, database: sqlite3.Connection, size: int) -> bool:
        def pragma(name: str) -> int:
            return database.execute(f"PRAGMA {name}").fetchone()[0]

        most_pages = (self._most_bytes - size) / pragma("page_size")
        while pragma("page_count") - pragma("freelist_count") > most_pages:
            oldest = "SELECT key FROM uses WHERE time < ? ORDER BY time LIMIT 1"
            if not (key := database.execute(oldest, [self._began]).fetchone()):
                return False
            database.execute("DELETE FROM entries WHERE key = ?", key)
            database.execute("DELETE FROM uses WHERE key = ?", key)
        return True

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        self._file.parent.mkdir(0o700, parents=True, exist_ok=True)  # features tell of the photos
        with (
            contextlib.closing(sqlite3.connect(self._file, timeout=WAIT_SECONDS)) as database,
            database,
        ):
            database.executescript(f"PRAGMA auto_vacuum = FULL; {TABLES}")
            yield database

    @contextlib.contextmanager
    def _unless_unusable(self) -> Iterator[None]:
        try:
            yield
        except OSError, sqlite3.OperationalError:
            pass
        except sqlite3.DatabaseError, safetensors.SafetensorError:  # damaged, so start anew
            with contextlib.suppress(OSError):
                self._file.unlink()


def _limit() -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (gigabytes := float(os.environ.get(LIMIT) or GIGABYTES)) < math.inf:
            return gigabytes * 1e9
    raise UserError(f"{LIMIT} is a number of gigabytes, or 0, and not {os.environ[LIMIT]!r}.")
