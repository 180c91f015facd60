"""The PyTorch peers' input: by Pillow in DataLoader workers, or cut on the device."""

import functools
import os
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torchvision import transforms
from workloads import Workload, episode_rows

from fsl_jax.backbones import Preprocessing
from fsl_jax.data.sampling import Task


def device_of(work: Workload) -> torch.device:
    return torch.device("cuda" if work.machine.accelerator else "cpu")


def row_batches(work: Workload, task: Task, episodes: int) -> Iterator[list[int]]:
    rng, per_class = np.random.default_rng(0), work.machine.per_class
    while True:
        yield np.concatenate([episode_rows(task, per_class, rng) for _ in range(episodes)]).tolist()


def drawn_beforehand(work: Workload, episodes: int) -> Callable[[], Tensor]:
    """Rows [episodes, images], which spare the peer its sampling. Too many to fit a cache."""
    batches = max(512 // episodes, 4)
    rows = next(row_batches(work, work.task, batches * episodes))
    pool = torch.tensor(rows, device=device_of(work)).view(batches, episodes, -1)
    return functools.partial(random.choice, list(pool))


def _boxes(length: int, grid: int, ratio: float) -> list[tuple[int, int, int, int]]:
    cell, reach = length // grid, int(length / grid * ratio) // 2
    centres = range(cell // 2, cell * grid, cell)
    edges = [(max(centre - reach, 0), min(centre + reach, length)) for centre in centres]
    return [(left, top, right, bottom) for top, bottom in edges for left, right in edges]


def _grids(config: ConfigDict) -> tuple[int, ...]:
    return config.features.grids if config.features.kind == "pyramid" else ()


class PillowViews(torch.utils.data.Dataset):
    """An image's patches, or its one augmented view, [views, 3, size, size], and its row."""

    def __init__(self, images: np.ndarray, config: ConfigDict, training: bool) -> None:
        self.images, self.training, self.grids = images, training, _grids(config)
        size = config.features.size
        before: list[Any] = [transforms.Resize((size, size))]
        after: list[Any] = [
            transforms.ToTensor(),
            transforms.Normalize(Preprocessing.mean, Preprocessing.std),
        ]
        if training:
            before.append(transforms.RandomHorizontalFlip())
        if training and not self.grids:
            before.append(transforms.RandomCrop(size, round(size * config.train.augment.shift)))
            after.append(transforms.RandomErasing(0.5, (0.02, 0.4)))
        self.transform = transforms.Compose(before + after)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        image = Image.fromarray(self.images[row])
        ratios = [random.uniform(1, 3) if self.training else 2 for _ in self.grids]
        boxes = [
            b for g, r in zip(self.grids, ratios, strict=True) for b in _boxes(image.width, g, r)
        ]
        views = [image.crop(box) for box in boxes] or [image]
        return torch.stack([self.transform(view) for view in views]), row


def loader(work: Workload, task: Task, episodes: int, training: bool) -> Iterator[list[Tensor]]:
    batches = torch.utils.data.DataLoader(
        PillowViews(work.split().images, work.config(), training),
        batch_sampler=row_batches(work, task, episodes),
        num_workers=min(os.cpu_count() or 1, 8),
        pin_memory=work.machine.accelerator,
        multiprocessing_context="fork",
    )
    for batch in batches:
        yield [x.to(device_of(work), non_blocking=True) for x in batch]


class DeviceViews:
    """The split as bytes on the device. Each method gives views [B, views, 3, size, size]."""

    def __init__(self, work: Workload) -> None:
        self.config, self.device = work.config(), device_of(work)
        self.table = torch.tensor(work.split().images, device=self.device)
        self.mean, self.std = (
            255 * torch.tensor(x, device=self.device)
            for x in (Preprocessing.mean, Preprocessing.std)
        )
        size, length = self.config.features.size, self.table.shape[1]
        self.along = (torch.arange(size, device=self.device) + 0.5) / size
        grids = _grids(self.config)
        boxes = [box for grid in grids for box in _boxes(length, grid, 2)]
        self.test_boxes = torch.tensor(boxes, device=self.device).view(1, -1, 4) / length
        cells = [
            ((x + 0.5) / g, (y + 0.5) / g, 0.5 / g) for g in grids for y, x in np.ndindex(g, g)
        ]
        self.cells = torch.tensor(cells, device=self.device).float().view(-1, 3)

    def for_test(self, rows: Tensor) -> Tensor:
        if not len(self.cells):
            return self._images(rows)[:, None]
        low, high = self.test_boxes.expand(len(rows), -1, -1).split(2, -1)
        return self._cut(rows, low, high, flip=False)

    def for_pretraining(self, rows: Tensor) -> Tensor:
        """A random resized crop and a flip."""
        draws = torch.rand(len(rows), 1, 4, device=self.device)
        least = self.config.pretrain.augment.min_area
        side = (least + (1 - least) * draws[..., :1]).sqrt()
        stretch = (4 / 3) ** (draws[..., 1:2] - 0.5)
        lengths = torch.cat([side * stretch, side / stretch], -1).clamp(max=1)
        low = draws[..., 2:] * (1 - lengths)
        return self._cut(rows, low, low + lengths)

    def for_episodes(self, rows: Tensor) -> Tensor:
        """SSFormers' patches at random ratios, or CAN's shift and random erasing; and a flip."""
        draws = torch.rand(len(rows), max(len(self.cells), 1), 7, device=self.device)
        if len(self.cells):
            centres, spread = self.cells[:, :2], self.cells[:, 2:] * (1 + 2 * draws[..., :1])
            return self._cut(rows, (centres - spread).clamp(0, 1), (centres + spread).clamp(0, 1))
        low = (2 * draws[..., :2] - 1) * self.config.train.augment.shift
        inside = (self.along - draws[..., 2:4, None]).abs() < 0.07 + 0.25 * draws[..., 4:6, None]
        box = inside[:, :, 0, :, None] & inside[:, :, 1, None] & (draws[..., 6:, None] < 0.5)
        return self._cut(rows, low, low + 1).masked_fill_(box[:, :, None], 0)

    def _images(self, rows: Tensor) -> Tensor:
        return ((self.table[rows] - self.mean) / self.std).permute(0, 3, 1, 2)

    def _cut(self, rows: Tensor, low: Tensor, high: Tensor, flip: bool = True) -> Tensor:
        """The boxes between the corners [B, views, 2], in shares of the side, channels last."""
        xs, ys = (2 * (low[..., None] + (high - low)[..., None] * self.along) - 1).unbind(2)
        if flip:
            xs = torch.where(torch.rand_like(low[..., :1]) < 0.5, xs.flip(-1), xs)
        grid = torch.stack(torch.broadcast_tensors(xs[:, :, None], ys[..., None]), -1)
        views = F.grid_sample(self._images(rows), grid.flatten(1, 2), align_corners=False)
        views = views.permute(0, 2, 3, 1).reshape(*grid.shape[:4], 3)
        return views.contiguous().permute(0, 1, 4, 2, 3)
