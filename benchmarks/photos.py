"""Photos from files to labels, beside a tuned transformers.

The process that calls `timings` never opens the device, so each of its children has it alone.
"""

import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import torch
from measure import Timing, check_agreement, isolated, repeat
from PIL import Image
from torch_tuning import compiled, fastest_dtype, tune
from workloads import Machine

from fsl_jax import FewShotClassifier
from fsl_jax.backbones import Preprocessing, pretrained
from fsl_jax.classifier.examples import batched
from fsl_jax.data.threads import CORES
from fsl_jax.runtime import precision

SIZES = {"640 x 480 JPEGs": (640, 480), "12-megapixel JPEGs": (4000, 3000)}
PEER = "transformers tuned"
LABELS = ["a", "a", "b", "b"]
PEAK_MEMORY = """
import sys; from fsl_jax.main import main
assert main(sys.argv[1:]) == 0
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def timings(machine: Machine, quick: bool) -> Iterator[tuple[str, Timing, Timing | None]]:
    """Each row's name, fsl_jax's timing, and the peer's if it has one."""
    with tempfile.TemporaryDirectory() as name:
        folder, saved = Path(name), Path(name, "saved.fsl")
        model = isolated(_tiny_model, folder / "model") if machine.tiny else pretrained.DEFAULT
        examples = [_write_photo(folder / f"{i}.jpg", (640, 480), i) for i in range(len(LABELS))]
        isolated(_save_classifier, model, {}, examples, saved)
        expected = isolated(_class_token, model)

        count = 2 if machine.tiny else 512 if machine.accelerator else 16 if quick else 48
        for kind, size in list(SIZES.items())[: 1 if quick else None]:
            paths = [_write_photo(folder / "query.jpg", size, 9)] * count
            theirs = isolated(_transformers, machine, model, expected, paths)
            yield f"{count} photos, {kind}", isolated(_predict, saved, paths), theirs

        each = [_from_shell(saved, examples[0]).median for _ in range(1 if machine.tiny else 4)]
        yield "one photo from the shell, saved classifier", Timing(each[1:] or each), None

        # On a cheap network, since only the growth of memory matters.
        cheap = model if machine.tiny else "timm/resnet18.a1_in1k"
        isolated(_save_classifier, cheap, {"features.size": 32}, examples, saved)
        (queries := folder / "queries").mkdir()
        photo = _write_photo(folder / "small.jpg", (160, 120), 0)
        for count in (10,) if quick else (1000, 10_000):
            for number in range(len(list(queries.iterdir())), count):
                (queries / f"{number}.jpg").hardlink_to(photo)
            yield f"{count:,} photos from the shell, 32 pixels", _from_shell(saved, queries), None


def _write_photo(path: Path, size: tuple[int, int], seed: int) -> Path:
    """Smooth shapes under grain, which makes a file about as large as a camera's."""
    rng = np.random.default_rng(seed)
    shapes = Image.fromarray(rng.integers(0, 240, (24, 32, 3), np.uint8)).resize(size)
    grain = rng.integers(0, 16, (size[1], size[0], 1), np.uint8)
    Image.fromarray(np.asarray(shapes).clip(max=239) + grain).save(path, quality=90)
    return path


def _tiny_model(folder: Path) -> str:
    import transformers

    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(config).save_pretrained(folder)
    return str(folder)


def _save_classifier(model: str, options: dict[str, int], examples: list[Path], path: Path) -> None:
    FewShotClassifier(model, options=options).fit(examples, LABELS).save(path)


def _predict(saved: Path, paths: list[Path]) -> Timing:
    """As a user's program calls it, with nothing set up beforehand."""
    return repeat(functools.partial(FewShotClassifier.load(saved).predict, paths), 0)


def _from_shell(saved: Path, query: Path) -> Timing:
    command = [sys.executable, "-c", PEAK_MEMORY, "predict", f"--model={saved}"]
    command += [f"--query={query}", f"--out={saved.with_suffix('.csv')}"]
    start = time.perf_counter()
    kilobytes = int(subprocess.check_output(command).split()[-1])
    return Timing([time.perf_counter() - start], peak_bytes=1024 * kilobytes)


def _class_token(model: str) -> tuple[np.ndarray, np.ndarray]:
    """Random pixels, and what fsl_jax makes of them in float32."""
    backbone = pretrained.build(pretrained.architecture(model))
    params = pretrained.encoder_variables(model, backbone)["params"]["backbone"]
    pixels = np.random.default_rng(0).normal(size=(1, pretrained.SIZE, pretrained.SIZE, 3))
    tokens = jax.jit(precision.exact(functools.partial(backbone.apply, method="tokens")))
    return pixels.astype(np.float32), np.asarray(tokens({"params": params}, pixels)[0])


@torch.no_grad()
def _transformers(
    machine: Machine, name: str, expected: tuple[np.ndarray, np.ndarray], paths: list[Path]
) -> Timing:
    """Files -> features, eager or compiled, whichever is faster. It is not asked to classify."""
    import transformers

    tune(inference=True)
    model, (pixels, ours) = transformers.AutoModel.from_pretrained(name).eval(), expected
    theirs = model(torch.tensor(pixels).permute(0, 3, 1, 2)).pooler_output
    check_agreement("DINOv2's class tokens", ours, theirs.numpy(), 1e-3)
    device, dtype = "cuda" if machine.accelerator else "cpu", fastest_dtype(machine)
    model, size = model.to(device, dtype), 64 if machine.accelerator else 8
    mean, std = (
        255 * torch.tensor(x, device=device) for x in (Preprocessing.mean, Preprocessing.std)
    )

    def features(images: torch.Tensor) -> torch.Tensor:
        return model(((images - mean) / std).to(dtype).permute(0, 3, 1, 2)).pooler_output

    def read(path: Path) -> np.ndarray:
        with Image.open(path) as image:
            image.draft("RGB", (2 * pretrained.SIZE,) * 2)
            return np.asarray(image.resize((pretrained.SIZE,) * 2, Image.Resampling.BICUBIC))

    def run(embed: Callable[[torch.Tensor], torch.Tensor]) -> None:
        with ThreadPoolExecutor(CORES) as threads:
            for batch in batched(threads.map(read, paths), size):
                embed(torch.from_numpy(np.stack(batch)).to(device)).float().cpu()

    forms = features, compiled(machine, features)
    timed = (repeat(functools.partial(run, embed), 0) for embed in forms)
    return min(timed, key=lambda timing: timing.median)
