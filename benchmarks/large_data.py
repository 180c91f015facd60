"""Data at tieredImageNet's size, on generated images: loading time, memory, and streaming speed.

  python benchmarks/large_data.py --scratch DIR [PART ...]

It needs Linux, and 45 GB in DIR, which is yours to delete afterwards. The parts, in their order:
  generate  write three datasets of growing size, as MetaOptNet's .npz files
  load      decode each into an empty cache
  speed     time training and test episodes, streamed and resident
  run       train briefly on the largest and test on all its test images, for the peak of memory
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import pickle
import re
import shutil
import statistics
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from fsl_jax import experiment
from fsl_jax.config import checks, loading
from fsl_jax.data import datasets
from fsl_jax.data.feed import Feed
from fsl_jax.data.sampling import Task
from fsl_jax.data.table import Dataset
from fsl_jax.evaluation import episodes
from fsl_jax.experiment.origins import random_weights
from fsl_jax.experiment.stages import make_stage
from fsl_jax.model import building
from fsl_jax.runtime import caches, parallel
from fsl_jax.runtime.memory import reusing_freed_memory
from fsl_jax.training import step
from fsl_jax.types import Bound

TIERED = {"train": (351, 448_695), "val": (97, 124_261), "test": (160, 206_209)}
SIDE = 84
DIVISORS = (16, 4, 1)  # each dataset has all the classes, and this much fewer images
ROUNDS = 9


def config_of(scratch: Path, divisor: int, method: str = "ssformers") -> ConfigDict:
    """The `small` recipe: the cheaper a step, the more a slow feed would show."""
    options = {"data.path": str(scratch / f"source-{divisor}"), "features.mirror": False}
    return loading.load(f"configs/{method}.py:tiered_imagenet,small", options)


def report(**row: Any) -> None:
    print(
        json.dumps({k: round(v, 3) if isinstance(v, float) else v for k, v in row.items()}),
        flush=True,
    )


@contextlib.contextmanager
def measured(**row: Any) -> Iterator[None]:
    """Anonymous memory is the process's own. Mapped files are the kernel's to keep or drop."""
    peak, done = [0], threading.Event()

    def watch() -> None:
        while not (peak[0] and done.wait(0.02)):
            (kib,) = re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
            peak[0] = max(peak[0], 1024 * int(kib))

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    done.set()
    watcher.join()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    report(**row, seconds=wall, cpu_seconds=cpu, peak_anonymous_gb=peak[0] / 1e9)


def generate(scratch: Path) -> None:
    rng = np.random.default_rng(0)
    block = rng.integers(0, 256, (256, SIDE * SIDE * 3), np.uint8)
    for divisor, (split, (classes, images)) in itertools.product(DIVISORS, TIERED.items()):
        folder, count = scratch / f"source-{divisor}", images // divisor
        folder.mkdir(parents=True, exist_ok=True)
        labels = np.arange(count) * classes // count
        (folder / f"{split}_labels.pkl").write_bytes(pickle.dumps({"labels": labels}))
        with (
            zipfile.ZipFile(folder / f"{split}_images.npz", "w") as npz,
            npz.open("images.npy", "w", force_zip64=True) as file,
        ):
            header = {"descr": "|u1", "fortran_order": False, "shape": (count, SIDE, SIDE, 3)}
            np.lib.format.write_array_header_1_0(file, header)
            for start in range(0, count, len(block)):
                block[:, :16] = rng.integers(0, 256, (len(block), 16))  # so that no two are equal
                file.write(block[: count - start].data)


def load(scratch: Path) -> None:
    shutil.rmtree(caches.cache_dir() / "data", ignore_errors=True)
    for divisor in DIVISORS:
        images = sum(count // divisor for _, count in TIERED.values())
        for work in ("first load", "load from the cache"):
            with measured(work=work, images=images, gb=images * SIDE * SIDE * 3 / 1e9):
                datasets.load(config_of(scratch, divisor).data)


def training(config: ConfigDict, name: str, dataset: Dataset, limit: float) -> Callable[[], Any]:
    model = building.build(checks.settings(config), len(dataset.splits["train"].classes))
    stage = make_stage(name, checks.settings(config), model, dataset)
    weights = random_weights(checks.settings(config), model)
    state = parallel.replicate(step.initial_state(stage.objective, weights, stage.key))
    feed = Feed(dataset.splits["train"].images, limit)
    batches = step.batches(stage.objective, feed, stage.key, 0)
    take_step = step.fitting_step(stage.objective, state, next(batches))

    def work() -> None:
        nonlocal state
        for batch in itertools.islice(batches, 4 if name == "pretrain" else 1):
            state, _ = take_step(state, batch)
        jax.block_until_ready(state)

    return work


def testing(config: ConfigDict, dataset: Dataset, scratch: Path) -> list[Callable[[], Any]]:
    """Episodes on generated features of all test images: resident, then streamed."""
    model, split = building.build(checks.settings(config), 1), dataset.splits["test"]
    head = Bound(model.head, random_weights(checks.settings(config), model)["head"])
    shape = len(split.images), sum(grid * grid for grid in config.features.grids), 64
    like = jax.ShapeDtypeStruct((1, *shape[1:]), np.float32)
    prepared = jax.eval_shape(
        lambda x: head.module.apply(head.variables, x, method="prepare"), like
    )
    files = (scratch / f"features-{number}" for number in itertools.count())

    def generated(leaf: Any) -> np.ndarray:
        table = np.memmap(next(files), np.float32, "w+", shape=shape[:1] + leaf.shape[1:])
        np.random.default_rng(0).random(dtype=np.float32, out=table)
        table.flush()
        return table

    features = jax.tree.map(generated, prepared)

    def work(feed: Feed) -> Callable[[], Any]:
        seeds, task = itertools.count(), Task(5, 5, 15)
        return lambda: list(episodes.predictions(head, feed, split.index(), task, 500, next(seeds)))

    return [work(Feed(features, np.inf)), work(Feed(features, 0))]


def speed(scratch: Path) -> None:
    """The smallest dataset on the device, against the largest streamed from a cold disk."""
    config = config_of(scratch, 1)
    small, large = (datasets.load(config_of(scratch, d).data) for d in (DIVISORS[0], 1))
    pairs = {
        f"{name} steps": [training(config, name, small, np.inf), training(config, name, large, 0)]
        for name in ("pretrain", "train")
    } | {"test episodes": testing(config, large, scratch)}
    for path in caches.cache_dir().glob("data/*/images"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    for name, pair in pairs.items():
        seconds = np.empty((1 + ROUNDS, 2))
        for turn, side in np.ndindex(seconds.shape):  # in turns, so that both meet the same noise
            start = time.perf_counter()
            pair[side]()
            seconds[turn, side] = time.perf_counter() - start
        resident, streamed = seconds[1:].T  # the first round compiles
        ratios = sorted(resident / streamed)
        report(
            work=name,
            resident_seconds=statistics.median(resident),
            streamed_seconds=statistics.median(streamed),
            relative_speed=statistics.median(ratios),
            least=ratios[0],
            most=ratios[-1],
        )


def run(scratch: Path) -> None:
    config = config_of(scratch, 1, "can")
    for stage in (config.pretrain, config.train):
        stage.update(steps=10, validations=1)
    config.validation.update(episodes=100, images_per_class=20)
    config.eval.episodes = 200
    shutil.rmtree(scratch / "run", ignore_errors=True)
    with measured(work="a whole run"):
        experiment.run(config, scratch / "run")


PARTS = {part.__name__: part for part in (generate, load, speed, run)}


def do(part: str, scratch: Path) -> None:
    with reusing_freed_memory(), caches.compilation_cache():  # as the command line does
        PARTS[part](scratch)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--scratch", required=True, type=Path, metavar="DIR")
    parser.add_argument("parts", nargs="*", metavar="PART")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    scratch = arguments.scratch.resolve() / "fsl_jax_large_data"
    os.environ["FSL_JAX_CACHE"] = str(scratch / "cache")
    for part in arguments.parts or PARTS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # whose memory is this part's
            pool.apply(do, (part, scratch))
            pool.close()
            pool.join()


if __name__ == "__main__":
    main()
