"""Photos from files to labels, beside a tuned transformers.

The process that calls `timings` never opens the device, so each of its children has it alone.
"""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from measure import Timing, isolated, repeat
from PIL import Image
from workloads import Machine

from fsl_jax import FewShotClassifier
from fsl_jax.backbones import pretrained
from fsl_jax.classifier import cache
from fsl_jax.runtime import precision

SIZES = {"640 x 480 JPEGs": (640, 480), "12-megapixel JPEGs": (4000, 3000)}
PEER, PEER_CALL = "transformers tuned", "transformers_peer:files_to_features"
LABELS = ["a", "a", "b", "b"]
UNCACHED = {cache.LIMIT: "0"}  # or only the first of the repeats would embed
PEAK_MEMORY = """
import sys; from fsl_jax.main import main
assert main(sys.argv[1:]) == 0
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def timings(
    machine: Machine, quick: bool, alone: bool
) -> Iterator[tuple[str, Timing, Timing | None]]:
    """Each row's name, fsl_jax's timing, and the peer's if it has one."""
    with tempfile.TemporaryDirectory() as name:
        folder, saved = Path(name), Path(name, "saved.fsl")
        models = {"DINOv2": pretrained.DEFAULT, "the default": pretrained.PAIR}
        if machine.tiny and not alone:
            models = {"tiny": isolated("transformers_peer:tiny_model", folder / "model")}
        examples = [_write_photo(folder / f"{i}.jpg", (640, 480), i) for i in range(len(LABELS))]
        count = 2 if machine.tiny else 512 if machine.accelerator else 16
        for title, model in list(models.items())[: 1 if quick else None]:
            isolated(_save_classifier, model, {}, examples, saved)
            for kind, size in list(SIZES.items())[: 1 if quick else None]:
                paths = [_write_photo(folder / f"q{i}.jpg", size, 9 + i) for i in range(count)]
                theirs = None
                if not alone:
                    expected = [isolated(_class_token, part) for part in pretrained.sources(model)]
                    theirs = isolated(PEER_CALL, machine, model, expected, paths)
                yield f"{count} photos, {kind}, {title}", isolated(_predict, saved, paths), theirs

        each = [_from_shell(saved, examples[0]).median for _ in range(1 if machine.tiny else 4)]
        yield "one photo from the shell, saved classifier", Timing(each[1:] or each), None

        if quick:
            return
        # On a cheap network, since only the growth of memory matters.
        isolated(_save_classifier, "timm/resnet18.a1_in1k", {"features.size": 32}, examples, saved)
        (queries := folder / "queries").mkdir()
        for count in (1000, 10_000):
            for number in range(len(list(queries.iterdir())), count):
                _write_photo(queries / f"{number}.jpg", (160, 120), number)
            yield f"{count:,} photos from the shell, 32 pixels", _from_shell(saved, queries), None


def _write_photo(path: Path, size: tuple[int, int], seed: int) -> Path:
    """Smooth shapes under grain, which makes a file about as large as a camera's."""
    rng = np.random.default_rng(seed)
    shapes = Image.fromarray(rng.integers(0, 240, (24, 32, 3), np.uint8)).resize(size)
    grain = rng.integers(0, 16, (size[1], size[0], 1), np.uint8)
    Image.fromarray(np.asarray(shapes).clip(max=239) + grain).save(path, quality=90)
    return path


def _save_classifier(model: str, options: dict[str, int], examples: list[Path], path: Path) -> None:
    FewShotClassifier(model, options=options).fit(examples, LABELS).save(path)


def _predict(saved: Path, paths: list[Path]) -> Timing:
    """As a user's program calls it, with nothing set up beforehand."""
    os.environ.update(UNCACHED)
    return repeat(functools.partial(FewShotClassifier.load(saved).predict, paths), 0)


def _from_shell(saved: Path, query: Path) -> Timing:
    command = [sys.executable, "-c", PEAK_MEMORY, "predict", f"--model={saved}"]
    command += [f"--query={query}", f"--out={saved.with_suffix('.csv')}"]
    start = time.perf_counter()
    kilobytes = int(subprocess.check_output(command, env=os.environ | UNCACHED).split()[-1])
    return Timing([time.perf_counter() - start], peak_bytes=1024 * kilobytes)


def _class_token(model: str) -> tuple[np.ndarray, np.ndarray]:
    """Random pixels, and what fsl_jax makes of them in float32."""
    backbone = pretrained.build(pretrained.architecture(model))
    params = pretrained.encoder_variables(model, backbone)["params"]["backbone"]
    pixels = np.random.default_rng(0).normal(size=(1, pretrained.SIZE, pretrained.SIZE, 3))
    tokens = jax.jit(precision.exact(functools.partial(backbone.apply, method="tokens")))
    return pixels.astype(np.float32), np.asarray(tokens({"params": params}, pixels)[0])
