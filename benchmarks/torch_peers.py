"""PyTorch's side of each row: as the methods were published, tuned, and easyfsl."""

import functools
import os
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch_models
from easyfsl_peers import PEERS
from measure import Timing, check_agreement, repeat
from ml_collections import ConfigDict
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torchvision import transforms
from workloads import CLASSES, EPISODES, PER_CLASS, Expected, Workload, episode_rows

from fsl_jax import runtime
from fsl_jax.backbones import Preprocessing
from fsl_jax.data.sampling import Task


def _device(work: Workload) -> torch.device:
    return torch.device("cuda" if work.accelerator else "cpu")


def _timed(work: Workload, run: Callable[[], Any], scale: float) -> Timing:
    def wait() -> None:
        run()
        if work.accelerator:
            torch.cuda.synchronize()

    timing = repeat(wait, work.budget, scale)
    timing.peak_bytes = torch.cuda.max_memory_allocated() if work.accelerator else None
    return timing


def _unpack(task: Task, tokens: Tensor) -> tuple[Tensor, Tensor]:
    split = task.ways * task.shots
    return tokens[:, :split].unflatten(1, (task.ways, task.shots)), tokens[:, split:]


def _labels(task: Task, episodes: int, device: torch.device) -> Tensor:
    return (
        torch.arange(task.ways, device=device).repeat_interleave(task.queries).repeat(episodes, 1)
    )


def _boxes(length: int, grid: int, ratio: float) -> list[tuple[int, int, int, int]]:
    cell, reach = length // grid, int(length / grid * ratio) // 2
    centres = range(cell // 2, cell * grid, cell)
    edges = [(max(centre - reach, 0), min(centre + reach, length)) for centre in centres]
    return [(left, top, right, bottom) for top, bottom in edges for left, right in edges]


class PillowViews(torch.utils.data.Dataset):
    """An image's patches, or its one augmented view, made by Pillow: [views, 3, size, size]."""

    def __init__(self, images: np.ndarray, config: ConfigDict, training: bool) -> None:
        self.images, self.training, size = images, training, config.features.size
        self.grids = config.features.grids if config.features.kind == "pyramid" else ()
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
        return torch.stack([self.transform(view) for view in views]), row // PER_CLASS


def _row_batches(task: Task, episodes: int) -> Iterator[list[int]]:
    rng = np.random.default_rng(0)
    while True:
        yield np.concatenate([episode_rows(task, rng)[0] for _ in range(episodes)]).tolist()


def _loader(work: Workload, task: Task, episodes: int, training: bool) -> Iterator[Any]:
    loader = torch.utils.data.DataLoader(
        PillowViews(work.split().images, work.config(), training),
        batch_sampler=_row_batches(task, episodes),
        num_workers=min(os.cpu_count() or 1, 8),
        pin_memory=work.accelerator,
        multiprocessing_context="fork",
    )
    for batch in loader:
        yield [x.to(_device(work), non_blocking=True).unflatten(0, (episodes, -1)) for x in batch]


@torch.no_grad()
def _checked_network(work: Workload, expected: Expected) -> torch_models.Network:
    network = torch_models.Network(work.config(), expected.weights).eval()
    assert expected.images is not None
    dataset = PillowViews(expected.images, work.config(), training=False)
    tokens = network(torch.stack([dataset[i][0] for i in range(len(expected.images))])[None])[0]
    # Pillow rounds its patches to whole grey levels.
    check_agreement(f"{work} tokens", expected.tokens[: len(tokens)], tokens.numpy(), 0.02)
    logits = network.head(*_unpack(work.task, torch.tensor(expected.tokens)[None]))[0]
    check_agreement(f"{work} logits", expected.logits, logits.numpy(), 1e-3)
    return network.to(_device(work))


def published_test_episodes(work: Workload, expected: Expected) -> Timing:
    network, task = _checked_network(work, expected), work.task
    batches, labels = _loader(work, task, 1, False), _labels(task, 1, _device(work))
    count = 16 if work.accelerator else 4  # more than the workers hold ready

    @torch.no_grad()
    def run() -> None:
        for _ in range(count):
            logits = network.head(*_unpack(task, network(next(batches)[0])))
            (logits.argmax(-1) == labels).float().mean().item()

    return _timed(work, run, EPISODES / count)


def training_step(work: Workload, expected: Expected, tuned: bool) -> Timing:
    network, options, device = (
        _checked_network(work, expected).train(),
        work.config().train,
        _device(work),
    )
    task, episodes = Task(options.ways, options.shots, options.queries), options.episodes_per_step
    labels = _labels(task, episodes, device)

    def loss(views: Tensor, owners: Tensor) -> Tensor:
        classes = owners[:, : task.ways * task.shots : task.shots]
        return network.head.loss(*_unpack(task, network(views)), labels, classes)

    compute: Any = loss
    if tuned:
        _tune()
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        compute, batches = torch.compile(loss), _device_views(work, task, episodes)
    else:
        batches = _loader(work, task, episodes, True)
    optimizer = torch.optim.SGD(
        network.parameters(), 5e-4, 0.9, weight_decay=5e-4, nesterov=True, fused=tuned
    )
    count = 16 if work.accelerator else 2

    def run() -> None:
        for _ in range(count):
            batch = next(batches)
            with torch.autocast(device.type, torch.bfloat16, enabled=tuned):
                value = compute(*batch)
            optimizer.zero_grad()
            value.backward()
            optimizer.step()

    timing = _timed(work, run, 1 / count)
    timing.compile_seconds *= tuned
    return timing


def _tune() -> None:
    runtime.reuse_freed_memory()  # the allocator setting that fsl_jax runs with
    torch.backends.cudnn.benchmark = True


def _device_views(work: Workload, task: Task, episodes: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Training views cut on the device, each by an affine sampling grid."""
    config, device = work.config(), _device(work)
    table = torch.tensor(work.split().images, device=device)
    mean, std = (
        255 * torch.tensor(x, device=device) for x in (Preprocessing.mean, Preprocessing.std)
    )
    size, patches = config.features.size, config.features.kind == "pyramid"
    grids = config.features.grids if patches else (1,)
    cells = [((x + 0.5) / g, (y + 0.5) / g, 0.5 / g) for g in grids for y, x in np.ndindex(g, g)]
    centres, reach = torch.tensor(cells, device=device).float().split((2, 1), -1)
    along = (torch.arange(size, device=device) + 0.5) / size
    for batch in _row_batches(task, episodes):
        rows = torch.tensor(batch).to(device, non_blocking=True)
        draws = torch.rand(len(rows), len(cells), 8, device=device)
        if patches:
            spread = reach * (1 + 2 * draws[..., :1])
            low, high = (centres - spread).clamp(0, 1), (centres + spread).clamp(0, 1)
        else:
            low = (2 * draws[..., :2] - 1) * config.train.augment.shift
            high = low + 1
        xs, ys = (2 * (low[..., None] + (high - low)[..., None] * along) - 1).unbind(2)
        xs = torch.where(draws[..., 2:3] < 0.5, xs.flip(-1), xs)
        grid = torch.stack(torch.broadcast_tensors(xs[:, :, None], ys[..., None]), -1)
        images = ((table[rows] - mean) / std).permute(0, 3, 1, 2)
        views = F.grid_sample(images, grid.flatten(1, 2), align_corners=False)
        views = views.permute(0, 2, 3, 1).reshape(len(rows), len(cells), size, size, 3)
        if not patches:  # random erasing
            inside = (along - draws[..., 3:5, None]).abs() < 0.07 + 0.25 * draws[..., 5:7, None]
            box = inside[:, :, 0, :, None] & inside[:, :, 1, None] & (draws[..., 7:, None] < 0.5)
            views = views.masked_fill(box[..., None], 0)
        channels_last = views.contiguous().permute(0, 1, 4, 2, 3)
        yield channels_last.unflatten(0, (episodes, -1)), (rows // PER_CLASS).view(episodes, -1)


def _cached_rows(task: Task, episodes: int, device: torch.device) -> Callable[[], Tensor]:
    """Episodes drawn beforehand, which spares the peer its sampling. Too many to fit a cache."""
    batches = max(512 // episodes, 4)
    pool = torch.tensor(next(_row_batches(task, batches * episodes)), device=device)
    return functools.partial(random.choice, list(pool.view(batches, episodes, -1)))


@torch.no_grad()
def tuned_head(work: Workload, expected: Expected) -> Timing:
    _tune()
    task, device = work.task, _device(work)
    head = torch_models.head(work.method, expected.weights).eval()
    tokens = torch.tensor(expected.tokens)
    logits = head(*_unpack(task, tokens[None]))[0]
    check_agreement(f"{work} logits", expected.logits, logits.numpy(), 1e-3)

    head = head.to(device, torch.bfloat16)
    table = torch.from_numpy(work.features(CLASSES * PER_CLASS)).to(device, torch.bfloat16)
    # On a CPU one episode already fills the cache.
    episodes = max(64 * 25 // task.ways**2, 1) if work.accelerator else 1
    draw, labels = _cached_rows(task, episodes, device), _labels(task, episodes, device)

    @torch.compile
    def accuracy(rows: Tensor) -> Tensor:
        return (head(*_unpack(task, table[rows])).argmax(-1) == labels).float().mean(1)

    count = 10 if task.ways == 5 else 1
    return _timed(
        work, lambda: [accuracy(draw()) for _ in range(count)], EPISODES / episodes / count
    )


def easyfsl_head(work: Workload, expected: Expected) -> Timing:
    task, device = work.task, _device(work)
    peer = PEERS[work.method](*expected.tokens.shape[1:]).load(expected.weights["head"])
    support, query = _unpack(task, torch.tensor(expected.tokens, device=device)[None])
    ours, theirs = torch.tensor(expected.logits), peer(support[0], query[0]).cpu()
    check_agreement(
        f"{work} probabilities", ours.softmax(-1).numpy(), theirs.softmax(-1).numpy(), 0.02
    )
    table = torch.from_numpy(work.features()).to(device)
    draw, labels = _cached_rows(task, 1, device), _labels(task, 1, device)

    def run() -> None:
        for _ in range(5):
            support, query = _unpack(task, table[draw()])
            (peer(support[0], query[0]).argmax(-1) == labels[0]).sum().item()

    return _timed(work, run, EPISODES / 5)
