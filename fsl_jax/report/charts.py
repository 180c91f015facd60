"""The report's figures. Call these within `lettering.figure_style`."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from threadpoolctl import threadpool_limits

from fsl_jax import ops
from fsl_jax.data.table import Split
from fsl_jax.report.analysis import Errors
from fsl_jax.report.attention import HEAT, Picture, enlarged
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
    scale: tuple[float, float] | None = None  # of a heat map: the values at its colours' ends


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
        validation = "validation" + ", many-way 1-shot" * (stage != "train")
        losses = [name for name in points[-1] if name.endswith("loss")]
        series = [(left, name, name.replace("_", " ")) for name in losses]
        series += [(right, "accuracy", "training"), (right, "validation", validation)]
        for axes, name, label in series:
            if values := [(point["step"], point[name]) for point in points if name in point]:
                marker = "o" if name == "validation" or len(values) < 10 else None
                axes.plot(*np.transpose(values), label=label, marker=marker, markersize=4)
        for axes, what in ((left, "loss"), (right, "accuracy (%)")):
            axes.set(
                title=f"{STAGE_TITLES.get(stage, stage)}: {what}", xlabel="step", xlim=(0, None)
            )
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
    rows = some_rows(split, TSNE_CLASSES, TSNE_IMAGES, seed)
    return side_by_side({"": ops.cosine(vectors[rows], vectors[rows])}, split, rows, seed)


def some_rows(split: Split, classes: int, images: int, seed: int) -> np.ndarray:
    """The first `images` of each of so many random classes."""
    chosen = np.random.default_rng(seed).permutation(len(split.classes))[:classes]
    rows = split.first_rows(images)
    return rows[np.isin(split.labels[rows], chosen)]


def side_by_side(
    similarities: Mapping[str, Any], split: Split, rows: np.ndarray, seed: int
) -> Figure:
    """A t-SNE of these rows for each of their matrices of similarities, under its title."""
    figure, labels = Figure((WIDTH, 4.2 if len(similarities) > 1 else 5.5)), split.labels[rows]
    panels = figure.subplots(1, len(similarities), squeeze=False)[0]
    for axes, (title, similarity) in zip(panels, similarities.items(), strict=True):
        mutual = np.asarray(similarity + similarity.T)
        squared = (mutual.max() - mutual) * ~np.eye(len(rows), dtype=bool)
        method = TSNE(
            perplexity=min(30, len(rows) / 4),
            max_iter=500,
            metric="precomputed",
            init="random",
            random_state=seed,
        )
        with threadpool_limits(1):  # beside a training run, its threads would spin for minutes
            points = method.fit_transform(np.sqrt(squared))
        marks = [
            axes.scatter(*points[labels == n].T, s=22, marker=marker)
            for n, marker in zip(np.unique(labels), "os^vDPX<>p", strict=False)
        ]
        axes.set(title=lettered(title), xticks=[], yticks=[])
        axes.spines[:].set(visible=bool(title), color="0.8")
    legend = figure.legend(
        marks, ["class"] * len(marks), loc="outside right center", markerscale=1.5, frameon=True
    )
    for text, n in zip(legend.get_texts(), np.unique(labels), strict=True):
        text.set_text(lettered(split.classes[n]))  # as a label, a name like _this would be hidden
    return figure


def matrices(extras: Mapping[str, Any], names: Sequence[str]) -> Figure:
    """Each array [Q, ...] with a row for each query, and all its other axes as the columns."""
    figure = Figure((WIDTH, 0.3 + 1.7 * len(extras)))
    for axes, (name, values) in zip(
        figure.subplots(len(extras), squeeze=False)[:, 0], extras.items(), strict=True
    ):
        rows = np.asarray(values, float).reshape(len(names), -1)
        figure.colorbar(axes.imshow(rows, cmap=HEAT, aspect="auto", interpolation="nearest"))
        axes.set_yticks(range(len(names)), [lettered(each) for each in names])
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.set_title(f"{lettered(name)} {list(np.shape(values))}")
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
    bars = 0.6 * any(tiles[0].scale for _, tiles in rows)
    figure = Figure((0.5 + bars + 1.3 * columns, 1.3 * len(rows) + 0.15 * title_lines))
    for (label, tiles), line in zip(
        rows, figure.subplots(len(rows), columns, squeeze=False), strict=True
    ):
        for axes in line:
            axes.set(xticks=[], yticks=[], frame_on=False)
        for tile, axes in zip(tiles, line, strict=False):
            axes.imshow(enlarged(tile.image))
            axes.set_title("\n".join(_title(tile)), fontsize=8, pad=3)
        line[0].set_ylabel(label)
        if scale := tiles[0].scale:
            bar = line[len(tiles) - 1].inset_axes((1.06, 0, 0.07, 1))
            figure.colorbar(ScalarMappable(Normalize(*scale), HEAT), bar).ax.tick_params(
                labelsize=7
            )
    return figure


def _title(tile: Tile) -> list[str]:
    return textwrap.wrap(lettered(tile.name, 56), 22) + [tile.note] * bool(tile.note)
