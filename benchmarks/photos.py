"""Time `fsl-jax predict` beside transformers in float32, and watch its memory.

pip install ".[bench]" && python benchmarks/photos.py [--quick]
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import transformers
from measure import Timing, check_agreement, repeat
from PIL import Image

from fsl_jax import FewShotClassifier, runtime
from fsl_jax.backbones import pretrained
from fsl_jax.runtime import devices

SIZES = {"640 x 480 JPEGs": (640, 480), "12-megapixel JPEGs": (4000, 3000)}
PARTS = ("throughput", "start", "memory")
PEER = "transformers, float32"
PEAK_MEMORY = """
import sys; from fsl_jax.main import main
assert main(sys.argv[1:]) == 0
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""

Row = dict[str, Any]


def rows(quick: bool) -> list[Row]:
    return list(_measured(PARTS[:1] if quick else PARTS, quick))


def _measured(parts: Sequence[str], quick: bool) -> Iterator[Row]:
    runtime.reuse_freed_memory()  # as the command line does
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        examples = [_write_photo(folder / f"{i}.jpg", (640, 480), i) for i in range(4)]
        classifier = FewShotClassifier().fit(examples, ["a", "a", "b", "b"])
        if "throughput" in parts:
            yield from _throughput(classifier, folder, quick)
        if "start" in parts:
            yield _one_photo(classifier, examples[0], folder)
        if "memory" in parts:
            yield from _memory(examples, folder)


def _write_photo(path: Path, size: tuple[int, int], seed: int) -> Path:
    """Smooth shapes under grain, which makes a file about as large as a camera's."""
    rng = np.random.default_rng(seed)
    shapes = Image.fromarray(rng.integers(0, 240, (24, 32, 3), np.uint8)).resize(size)
    grain = rng.integers(0, 16, (size[1], size[0], 1), np.uint8)
    Image.fromarray(np.asarray(shapes).clip(max=239) + grain).save(path, quality=90)
    return path


def _throughput(classifier: FewShotClassifier, folder: Path, quick: bool) -> Iterator[Row]:
    count = 512 if not devices.on_cpu() else 8 if quick else 32
    peer = _transformers()
    for name, size in SIZES.items():
        paths = [_write_photo(folder / "query.jpg", size, 9)] * count
        own = repeat(functools.partial(classifier.predict, paths), 0)
        theirs = repeat(functools.partial(peer, paths), 0)
        yield _row(f"{count} photos, {name}", own) | {
            "peer": PEER,
            "speedup": theirs.median / own.median,
            "target": 1,
            "peer_timing": theirs.summary(),
            "photos_per_second": {"fsl_jax": count / own.median, PEER: count / theirs.median},
        }


def _transformers() -> Callable[[Sequence[Path]], list[Any]]:
    """Files -> features, as its documentation shows. It is not asked to classify them."""
    device, batch = ("cuda", 64) if torch.cuda.is_available() else ("cpu", 8)
    processor = transformers.AutoImageProcessor.from_pretrained(pretrained.DEFAULT)
    model = transformers.AutoModel.from_pretrained(pretrained.DEFAULT).to(device).eval()

    @torch.inference_mode()
    def features(pixels: torch.Tensor) -> np.ndarray:
        return model(pixels.to(device)).pooler_output.cpu().numpy()

    backbone = pretrained.build(pretrained.architecture(pretrained.DEFAULT))
    params = pretrained.encoder_variables(pretrained.DEFAULT, backbone)["params"]["backbone"]
    pixels = torch.randn(1, 3, pretrained.SIZE, pretrained.SIZE)
    with jax.default_matmul_precision("highest"):
        ours, _ = jax.jit(lambda own, x: backbone.apply({"params": own}, x, method="tokens"))(
            params, pixels.permute(0, 2, 3, 1).numpy()
        )
    check_agreement("DINOv2's class tokens", np.asarray(ours), features(pixels), 1e-3)

    def read(paths: Sequence[Path]) -> torch.Tensor:
        photos = [Image.open(path).convert("RGB") for path in paths]
        return processor(photos, return_tensors="pt").pixel_values

    return lambda paths: [features(read(paths[i : i + batch])) for i in range(0, len(paths), batch)]


def _one_photo(classifier: FewShotClassifier, photo: Path, folder: Path) -> Row:
    classifier.save(saved := folder / "saved.fsl")
    command = [sys.executable, "-m", "fsl_jax.main", "predict", f"--model={saved}"]
    command += [f"--query={photo}", f"--out={folder / 'one.csv'}"]
    timing = repeat(lambda: subprocess.run(command, check=True, capture_output=True), 0)
    return _row("one photo from the shell, saved classifier", timing) | {"target_seconds": 5}


def _memory(examples: list[Path], folder: Path) -> Iterator[Row]:
    """On a cheap network, since only the growth matters."""
    cheap = FewShotClassifier("timm/resnet18.a1_in1k", options={"features.size": 32})
    cheap.fit(examples, ["a", "a", "b", "b"]).save(saved := folder / "cheap.fsl")
    (queries := folder / "queries").mkdir()
    photo = _write_photo(folder / "small.jpg", (160, 120), 0)
    command = [sys.executable, "-c", PEAK_MEMORY, "predict", f"--model={saved}"]
    command += [f"--query={queries}", f"--out={folder / 'many.csv'}"]
    for count in (1000, 10_000):
        for number in range(len(list(queries.iterdir())), count):
            (queries / f"{number}.jpg").hardlink_to(photo)
        start = time.perf_counter()
        kilobytes = int(subprocess.check_output(command).split()[-1])
        timing = Timing([time.perf_counter() - start], peak_bytes=1024 * kilobytes)
        yield _row(f"{count:,} photos from the shell, ResNet-18 at 32 pixels", timing)


def _row(name: str, own: Timing) -> Row:
    return {"name": name, "peer": None, "speedup": None, "target": None, "fsl_jax": own.summary()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="time fewer photos")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    for row in _measured(arguments.parts, arguments.quick):
        print(json.dumps(row), flush=True)
