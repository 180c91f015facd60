"""PyTorch's side of each row: as the methods were published, tuned, and easyfsl."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch_models
from easyfsl_peers import PEERS
from measure import Timing, check_agreement, repeat
from torch import Tensor
from torch.nn import functional as F
from torch_data import DeviceViews, PillowViews, device_of, drawn_beforehand, loader, row_batches
from torch_models import Network, Tensors
from torch_tuning import compiled, fastest_dtype, tune
from workloads import Expected, Workload

from fsl_jax.data.sampling import Task


def _timed(work: Workload, run: Callable[[], Any], scale: float) -> Timing:
    def wait() -> None:
        run()
        if work.machine.accelerator:
            torch.cuda.synchronize()

    timing = repeat(wait, work.machine.budget, scale)
    timing.peak_bytes = torch.cuda.max_memory_allocated() if work.machine.accelerator else None
    return timing


def _fastest(work: Workload, timed: Callable[[int], Timing], sizes: list[int]) -> Timing:
    """The peer at the batch size that suits it best."""
    timings = [timed(size) for size in sizes[: 1 if work.machine.tiny else None]]
    return min(timings, key=lambda timing: timing.median)


def _unpack(task: Task, items: Tensor) -> tuple[Tensor, Tensor]:
    """[E, images, ...] -> support [E, N, S, ...] and query [E, Q, ...]."""
    split = task.ways * task.shots
    return items[:, :split].unflatten(1, (task.ways, task.shots)), items[:, split:]


def _prepared(head: Any, task: Task, tokens: Tensor) -> tuple[Tensors, Tensors]:
    support, query = _unpack(task, tokens)
    return head.prepare(support)[0], head.prepare(query)[1]


def _labels(work: Workload, task: Task, episodes: int) -> Tensor:
    labels = torch.arange(task.ways, device=device_of(work))
    return labels.repeat_interleave(task.queries).repeat(episodes, 1)


@torch.no_grad()
def _check_head(work: Workload, head: Any, expected: Expected) -> None:
    logits = head(*_prepared(head, work.task, torch.tensor(expected.tokens)[None]))[0]
    check_agreement(f"{work} logits", expected.logits, logits.numpy(), 1e-3)


@torch.no_grad()
def _checked_network(work: Workload, expected: Expected) -> Network:
    network = Network(work.config(), expected.weights).eval()
    assert expected.images is not None
    dataset = PillowViews(expected.images, work.config(), training=False)
    tokens = network(torch.stack([dataset[i][0] for i in range(len(expected.images))])[None])[0]
    # Pillow rounds its patches to whole grey levels.
    check_agreement(f"{work} tokens", expected.tokens[: len(tokens)], tokens.numpy(), 0.02)
    _check_head(work, network.head, expected)
    return network.to(device_of(work))


def _channels_last(network: Network) -> Network:
    return network.to(memory_format=torch.channels_last)


def _autocast(work: Workload, enabled: bool = True) -> Any:
    return torch.autocast(device_of(work).type, torch.bfloat16, enabled and work.machine.bfloat16)


def published_test(work: Workload, expected: Expected) -> Timing:
    network, task = _checked_network(work, expected), work.task
    batches, labels = loader(work, task, 1, False), _labels(work, task, 1)
    count = 16 if work.machine.accelerator else 4  # more than the workers hold ready

    @torch.no_grad()
    def run() -> None:
        for _ in range(count):
            tokens = network(next(batches)[0][None])
            logits = network.head(*_prepared(network.head, task, tokens))
            (logits.argmax(-1) == labels).float().mean().item()

    return _timed(work, run, work.machine.episodes / count)


@torch.no_grad()
def tuned_test(work: Workload, expected: Expected) -> Timing:
    """Every image is embedded once, and the episodes run on what the head prepares of it."""
    tune(inference=True)
    network, views = _channels_last(_checked_network(work, expected)), DeviceViews(work)
    embed = compiled(work.machine, lambda views: network(views[None])[0])

    def embedding(size: int) -> Timing:
        batches = torch.arange(10 * size, device=device_of(work)).view(10, -1) % len(views.table)
        with _autocast(work):
            run = lambda: [embed(views.for_test(rows)) for rows in batches]  # noqa: E731
            return _timed(work, run, len(views.table) / batches.numel())

    per_image = len(expected.tokens[0]) if network.patches else 1
    sizes = (512, 2048) if work.machine.accelerator else (32, 128)
    once = _fastest(work, embedding, [size // per_image for size in sizes])
    tokens = torch.rand(len(views.table), *expected.tokens.shape[1:])
    timing = _cached_episodes(work, network.head, tokens)
    return dataclasses.replace(
        timing,
        seconds=[each + once.median for each in timing.seconds],
        compile_seconds=timing.compile_seconds + once.compile_seconds,
    )


def tuned_head(work: Workload, expected: Expected) -> Timing:
    tune(inference=True)
    head = torch_models.head(work.method, expected.weights).eval()
    _check_head(work, head, expected)
    return _cached_episodes(work, head, torch.from_numpy(work.features()))


@torch.no_grad()
def _cached_episodes(work: Workload, head: Any, tokens: Tensor) -> Timing:
    """The head's work on each image, done once, and then the episodes."""
    head, tokens = (x.to(device_of(work), fastest_dtype(work.machine)) for x in (head, tokens))
    sample = tokens[:120].clone()
    once = _timed(work, lambda: head.prepare(sample), len(tokens) / len(sample)).median
    as_support, as_query = head.prepare(tokens)
    del tokens

    def accuracy(rows: Tensor, labels: Tensor) -> Tensor:
        support, query = _unpack(work.task, rows)
        logits = head([x[support] for x in as_support], [x[query] for x in as_query])
        return (logits.argmax(-1) == labels).float().mean(1)

    accuracies = compiled(work.machine, accuracy)

    def episodes(size: int) -> Timing:
        draw, labels = drawn_beforehand(work, size), _labels(work, work.task, size)
        count = 10 if work.ways == 5 else 1
        run = lambda: [accuracies(draw(), labels) for _ in range(count)]  # noqa: E731
        return _timed(work, run, work.machine.episodes / size / count)

    sizes = (16, 64) if work.machine.accelerator else (1, 4)
    timing = _fastest(work, episodes, sorted({max(size * 25 // work.ways**2, 1) for size in sizes}))
    return dataclasses.replace(timing, seconds=[each + once for each in timing.seconds])


def pretraining_step(work: Workload, expected: Expected) -> Timing:
    network, views = _checked_network(work, expected).train(), DeviceViews(work)
    size, device = work.config().pretrain.batch, device_of(work)

    def loss(views: Tensor, rows: Tensor) -> Tensor:
        logits = network.classifier(network.backbone(views[:, 0]).mean((2, 3)))
        return F.cross_entropy(logits, rows // work.machine.per_class)

    drawn = (torch.randint(len(views.table), (size,), device=device) for _ in itertools.count())
    return _steps(work, network, loss, ([views.for_pretraining(r), r] for r in drawn), tuned=True)


def episodic_step(work: Workload, expected: Expected, tuned: bool) -> Timing:
    network, options = _checked_network(work, expected).train(), work.config().train
    task, episodes = Task(options.ways, options.shots, options.queries), options.episodes_per_step
    labels = _labels(work, task, episodes)

    def loss(views: Tensor, rows: Tensor) -> Tensor:
        tokens = network(views.unflatten(0, (episodes, -1)))
        classes = _unpack(task, rows.view(episodes, -1))[0][..., 0] // work.machine.per_class
        return network.head.loss(*_prepared(network.head, task, tokens), labels, classes)

    if not tuned:
        return _steps(work, network, loss, loader(work, task, episodes, True), tuned)
    views = DeviceViews(work)
    drawn = (
        torch.tensor(rows).to(device_of(work), non_blocking=True)
        for rows in row_batches(work, task, episodes)
    )
    return _steps(work, network, loss, ([views.for_episodes(r), r] for r in drawn), tuned)


def _steps(
    work: Workload,
    network: Network,
    loss: Callable[[Tensor, Tensor], Tensor],
    batches: Iterator[list[Tensor]],
    tuned: bool,
) -> Timing:
    if tuned:
        tune(inference=False)
        network, loss = _channels_last(network), compiled(work.machine, loss)
    optimizer = torch.optim.SGD(
        network.parameters(), 5e-4, 0.9, weight_decay=5e-4, nesterov=True, fused=tuned
    )
    count = 16 if work.machine.accelerator else 2

    def run() -> None:
        for batch in itertools.islice(batches, count):
            with _autocast(work, tuned):
                value = loss(*batch)
            optimizer.zero_grad()
            value.backward()
            optimizer.step()

    timing = _timed(work, run, 1 / count)
    timing.compile_seconds *= tuned
    return timing


def as_in_easyfsl(work: Workload) -> Workload | None:
    """The work with the options that make its head equal to easyfsl's. None if that has none."""
    if work.method not in PEERS:
        return None
    options = PEERS[work.method](*work.token_shape).options
    return dataclasses.replace(work, head_options=tuple(options.items()))


def easyfsl_head(work: Workload, expected: Expected) -> Timing:
    task, device = work.task, device_of(work)
    peer = PEERS[work.method](*expected.tokens.shape[1:]).load(expected.weights["head"])
    support, query = _unpack(task, torch.tensor(expected.tokens, device=device)[None])
    ours, theirs = torch.tensor(expected.logits), peer(support[0], query[0]).cpu()
    check_agreement(
        f"{work} probabilities", ours.softmax(-1).numpy(), theirs.softmax(-1).numpy(), 0.02
    )
    table = torch.from_numpy(work.features()).to(device)
    draw, labels = drawn_beforehand(work, 1), _labels(work, task, 1)

    def run() -> None:
        for _ in range(5):
            support, query = _unpack(task, table[draw()])
            (peer(support[0], query[0]).argmax(-1) == labels[0]).sum().item()

    return _timed(work, run, work.machine.episodes / 5)
