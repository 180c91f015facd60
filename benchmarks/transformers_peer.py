"""The peer of `predict`: transformers, with threaded decoding at a reduced size."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers
from measure import Timing, check_agreement, repeat
from PIL import Image
from torch_tuning import compiled, fastest_dtype, tune
from workloads import Machine

from fsl_jax.backbones import Preprocessing, pretrained
from fsl_jax.classifier.embedding import batched
from fsl_jax.runtime.threads import CORES


def tiny_model(folder: Path) -> str:
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(config).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def files_to_features(
    machine: Machine, name: str, expected: tuple[np.ndarray, np.ndarray], paths: list[Path]
) -> Timing:
    """Files -> features, eager or compiled, whichever is faster. It is not asked to classify."""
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
