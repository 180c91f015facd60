"""The report's figures. Call these within `lettering.figure_style`."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

from fsl_jax.data.table import Split
from fsl_jax.report.analysis import Errors
from fsl_jax.report.attention import Picture, enlarged
from fsl_jax.report.lettering import lettered

WIDTH = 9.0  # inches
BLUE, GREY = "#1f62a8", "#7b8794"
BARS_PER_COLUMN, MOST_BARS = 54, 162
MOST_CONFUSED = 40
TSNE_CLASSES, TSNE_IMAGES = 10, 60
STAGE_TITLES = {"pretrain": "Pre-training", "train": "Episodic training"}


class Tile(NamedTuple):
    image: Picture
    name: str = ""
    note: str = ""


class Dots(NamedTuple):
    """One line of the results chart."""

    label: str
    accuracy: dict[int, float]  # by shots
    interval: dict[int, float]  # empty for a published figure


Sheet = list[tuple[str, list[Tile]]]  # rows of pictures, each with its label


def curves(stages: Mapping[str, Sequence[Mapping[str, Any]]]) -> Figure:
    figure = Figure((WIDTH, 2.7 * len(stages)))
    for (stage, points), (left, right) in zip(
        stages.items(), figure.subplots(len(stages), 2, squeeze=False), strict=True
    ):
        # Pre-training is validated among all the validation classes at once.
        validation = "validation" + ", many-way 1-shot" * (stage == "pretrain")
        losses = [name for name in points[-1] if name.endswith("loss")]
        series = [(left, name, name.replace("_", " ")) for name in losses]
        series += [(right, "accuracy", "training"), (right, "validation", validation)]
        for axes, name, label in series:
            if values := [(point["step"], point[name]) for point in points if name in point]:
                marker = "o" if name == "validation" or len(values) < 10 else None
                axes.plot(*np.transpose(values), label=label, marker=marker, markersize=4)
        for axes, what in ((left, "loss"), (right, "accuracy (%)")):
            axes.set(title=f"{STAGE_TITLES[stage]}: {what}", xlabel="step", xlim=(0, None))
            axes.grid()
            if len(axes.lines) > (axes is left):
                axes.legend()
    return figure


def results(lines: Sequence[Dots]) -> Figure:
    all_shots = sorted({shots for line in lines for shots in line.interval})
    lines = sorted(lines, key=lambda line: line.accuracy.get(all_shots[0], 0))
    figure = Figure((WIDTH, 0.9 + 0.27 * len(lines)))
    panels = figure.subplots(1, len(all_shots), sharey=True, squeeze=False)[0]
    for shots, axes in zip(all_shots, panels, strict=True):
        for y, line in enumerate(lines):
            if (value := line.accuracy.get(shots)) is not None:
                reach, colour = line.interval.get(shots, 0), BLUE if line.interval else GREY
                axes.errorbar(value, y, xerr=reach, fmt="o", color=colour, markersize=5)
                at = {"xytext": (6, 0), "textcoords": "offset points", "va": "center"}
                axes.annotate(f"{value:.2f}", (value + reach, y), color=colour, **at)
        left, right = axes.get_xlim()
        axes.set(title=f"5-way {shots}-shot", xlabel="accuracy (%)")
        axes.set(xlim=(left, right + 0.2 * (right - left)), ylim=(-0.7, len(lines) - 0.3))
        axes.grid(axis="x")
    panels[0].set_yticks(range(len(lines)), [lettered(line.label, 52) for line in lines])
    for label, line in zip(panels[0].get_yticklabels(), lines, strict=True):
        label.set_color(BLUE if line.interval else "black")
    return figure


def tsne(vectors: np.ndarray, split: Split, seed: int) -> Figure:
    classes = np.sort(np.random.default_rng(seed).permutation(len(split.classes))[:TSNE_CLASSES])
    rows = split.first_rows(TSNE_IMAGES)
    rows = rows[np.isin(split.labels[rows], classes)]
    method = TSNE(perplexity=min(30, len(rows) / 4), max_iter=500, init="random", random_state=seed)
    with threadpool_limits(1):  # beside a training run, its threads would spin for minutes
        points = method.fit_transform(normalize(vectors[rows]))
    figure = Figure((WIDTH, 5.5))
    axes = figure.subplots()
    for n, marker in zip(classes, "os^vDPX<>p", strict=False):
        x, y = points[split.labels[rows] == n].T
        axes.scatter(x, y, s=22, marker=marker, label="class")
    legend = figure.legend(loc="outside right center", markerscale=1.5, frameon=True)
    for text, n in zip(legend.get_texts(), classes, strict=True):
        text.set_text(lettered(split.classes[n]))  # as a label, a name like _this would be hidden
    axes.set_axis_off()
    return figure


def per_class(errors: Errors, names: Sequence[str]) -> Figure:
    """The least accurate first. Of very many classes, both ends."""
    classes = errors.ranked_classes()
    if len(classes) > MOST_BARS:
        classes = np.concatenate([classes[: MOST_BARS // 2], classes[-MOST_BARS // 2 :]])
    columns = np.array_split(classes, math.ceil(len(classes) / BARS_PER_COLUMN))
    figure = Figure((WIDTH, 0.7 + 0.18 * len(columns[0])))
    for column, axes in zip(
        columns, figure.subplots(1, len(columns), squeeze=False)[0], strict=True
    ):
        bars = axes.barh(range(len(column)), errors.shares.diagonal()[column], color=BLUE)
        axes.bar_label(bars, fmt="%.0f", padding=2, fontsize=7)
        labels = [lettered(names[n], 44 // len(columns) + 8) for n in column]
        axes.set_yticks(range(len(column)), labels, fontsize=8)
        axes.set(xlim=(0, 100), ylim=(len(columns[0]) - 0.4, -0.6), xlabel="accuracy (%)")
        axes.grid(axis="x")
    return figure


def confusion(errors: Errors, names: Sequence[str]) -> Figure:
    """The most confused classes first, which puts a pair side by side."""
    order = [*(n for pair in errors.ranked_pairs() for n in pair), *errors.ranked_classes()]
    classes = list(dict.fromkeys(order))[:MOST_CONFUSED]
    shares = errors.shares[np.ix_(classes, classes)]
    np.fill_diagonal(shares, np.nan)  # the right answers would drown the rest
    figure = Figure((WIDTH, 8))
    axes = figure.subplots()
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=np.nanmax(shares, initial=1))
    axes.set_facecolor("0.85")
    ticks, labels = range(len(classes)), [lettered(names[n]) for n in classes]
    axes.set_xticks(ticks, labels, rotation=90, fontsize=8)
    axes.set_yticks(ticks, labels, fontsize=8)
    axes.set(xlabel="predicted class", ylabel="true class")
    figure.colorbar(image, shrink=0.6, label="% of the true class's queries")
    return figure


def sheet(rows: Sheet) -> Figure:
    columns = max(len(tiles) for _, tiles in rows)
    title_lines = sum(max(len(_title(tile)) for tile in tiles) for _, tiles in rows)
    figure = Figure((0.5 + 1.3 * columns, 1.3 * len(rows) + 0.15 * title_lines))
    for (label, tiles), line in zip(
        rows, figure.subplots(len(rows), columns, squeeze=False), strict=True
    ):
        for axes in line:
            axes.set(xticks=[], yticks=[], frame_on=False)
        for tile, axes in zip(tiles, line, strict=False):
            axes.imshow(enlarged(tile.image))
            axes.set_title("\n".join(_title(tile)), fontsize=8, pad=3)
        line[0].set_ylabel(label)
    return figure


def _title(tile: Tile) -> list[str]:
    return textwrap.wrap(lettered(tile.name, 56), 22) + [tile.note] * bool(tile.note)
