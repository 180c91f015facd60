"""Decoded images are cached once, and a cache that is stale or damaged is never used."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import stored
from helpers import ROOT, no_room_past
from stored import SAMPLE, contents, expected, load, png, write

from fsl_jax.data import cache
from fsl_jax.errors import UserError
from fsl_jax.runtime import caches


def test_too_little_disk_is_said_before_decoding(root, monkeypatch):
    usage = shutil.disk_usage(root)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match=r"Decoding 21 images needs .*FSL_JAX_CACHE"):
        load(stored.split_folders(root))


@pytest.fixture
def decodings(monkeypatch):
    """Gains an item each time that a table is written."""
    calls, original = [], cache.Entry._write
    monkeypatch.setattr(cache.Entry, "_write", lambda *a: calls.append(1) or original(*a))
    return calls


def test_the_cache_is_reused_until_a_file_changes(root, decodings):
    file = stored.split_folders(root) / "train/n00000001/0.png"
    first = load(root)
    assert load(root).fingerprint == first.fingerprint and len(decodings) == 1
    assert isinstance(first.splits["train"].images, np.memmap)
    before = file.stat()
    write(file, png(255 - SAMPLE["train"]["n00000001"][0]).ljust(before.st_size))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` would leave it
    assert file.stat().st_size == before.st_size
    changed = load(root)
    file.unlink()
    assert len({first.fingerprint, changed.fingerprint, load(root).fingerprint}) == 3
    assert contents(first) == expected()  # a running job keeps its images
    assert load(root, size=16).splits["val"].images.shape == (6, 16, 16, 3)


def test_a_warm_cache_is_used_without_a_write(root, monkeypatch):
    load(stored.split_folders(root))
    monkeypatch.setattr(cache, "locked", None)
    assert contents(load(root)) == expected()


def test_a_failed_write_names_its_file(root):
    stored.split_folders(root)
    with pytest.raises(OSError, match=r"File too large: .*images"), no_room_past(1000):
        load(root)


@pytest.mark.parametrize("name", ["images", "index.json"])
def test_a_damaged_cache_is_rebuilt(root, name):
    load(stored.split_folders(root))
    (file,) = caches.cache_dir().glob(f"data/*/{name}")
    os.truncate(file, 100)
    assert contents(load(root)) == expected()


def test_loads_at_the_same_time_decode_once(root, decodings):
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(load, [stored.split_folders(root)] * 4))
    assert len(decodings) == 1 and all(contents(dataset) == expected() for dataset in loaded)


def test_the_cache_survives_a_kill(root):
    load(stored.split_folders(root))
    (root / "train/n00000001/0.png").touch()
    program = (
        "import os, sys, stored; from fsl_jax.data import cache\n"
        "cache._Repeats.add = lambda *_: os.kill(os.getpid(), 9)\n"
        "stored.load(sys.argv[1])"
    )
    killed = subprocess.run([sys.executable, "-c", program, root], cwd=ROOT / "tests")
    assert killed.returncode == -signal.SIGKILL
    assert contents(load(root)) == expected()
