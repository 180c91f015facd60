"""The peer of `predict`: transformers, with threaded decoding at a reduced size."""

import functools
import itertools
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

from fsl_jax.backbones import pretrained
from fsl_jax.runtime.threads import CORES


def tiny_model(folder: Path) -> str:
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(config).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def files_to_features(
    machine: Machine, name: str, expected: list[tuple[np.ndarray, np.ndarray]], paths: list[Path]
) -> Timing:
    """Files -> features, eager or compiled, whichever is faster. It is not asked to classify."""
    tune(inference=True)
    device, dtype = "cuda" if machine.accelerator else "cpu", fastest_dtype(machine)
    towers, size = [], 64 if machine.accelerator else 8
    for source, (pixels, ours) in zip(pretrained.sources(name), expected, strict=True):
        model = transformers.AutoModel.from_pretrained(source).eval()
        model = getattr(model, "vision_model", model)
        theirs = model(torch.tensor(pixels).permute(0, 3, 1, 2)).pooler_output
        check_agreement(f"{source}'s vectors", ours, theirs.numpy(), 1e-3)
        usual = pretrained.build(pretrained.architecture(source)).preprocessing
        mean, std = (255 * torch.tensor(x, device=device) for x in (usual.mean, usual.std))
        towers.append((model.to(device, dtype), mean, std))

    def features(images: torch.Tensor) -> torch.Tensor:
        return torch.hstack(
            [
                model(((images - mean) / std).to(dtype).permute(0, 3, 1, 2)).pooler_output
                for model, mean, std in towers
            ]
        )

    def read(path: Path) -> np.ndarray:
        with Image.open(path) as image:
            image.draft("RGB", (2 * pretrained.SIZE,) * 2)
            return np.asarray(image.resize((pretrained.SIZE,) * 2, Image.Resampling.BICUBIC))

    def run(embed: Callable[[torch.Tensor], torch.Tensor]) -> None:
        with ThreadPoolExecutor(CORES) as threads:
            for batch in itertools.batched(threads.map(read, paths), size):
                embed(torch.from_numpy(np.stack(batch)).to(device)).float().cpu()

    forms = features, compiled(machine, features)
    timed = (repeat(functools.partial(run, embed), 0) for embed in forms)
    return min(timed, key=lambda timing: timing.median)
