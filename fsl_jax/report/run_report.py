"""A finished run -> RUN/report.html, and its figures in RUN/figures."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from ml_collections import ConfigDict
from PIL import Image

from fsl_jax import compare, published, results
from fsl_jax import model as models
from fsl_jax.config import checks, loading, recipes
from fsl_jax.console import say
from fsl_jax.data import datasets
from fsl_jax.data.table import Split
from fsl_jax.errors import UserError, some
from fsl_jax.report import analysis, charts, episode, page
from fsl_jax.report.charts import Dots, Sheet, Tile
from fsl_jax.report.lettering import figure_style
from fsl_jax.workdir import Workdir, stages

MOST_EPISODES = 2000  # unless the user asks for more
OPTIONS = (
    "data.path",
    "eval.split",
    "eval.ways",
    "eval.shots",
    "eval.queries",
    "eval.episodes",
    "eval.images_per_class",
    "eval.seed",
)
MISTAKES_PER_ROW = 6


def write(path: str, overrides: Mapping[str, Any]) -> None:
    if others := [name for name in overrides if name not in OPTIONS]:
        raise UserError(f"A report does not take {some(others)}. It takes {', '.join(OPTIONS)}.")
    workdir = Workdir(path)
    config, weights, about = workdir.trained()
    options = loading.flatten(config)
    config.eval.episodes = min(config.eval.episodes, MOST_EPISODES)
    loading.override(config, overrides)
    checks.check_options(config)
    dataset, rows = datasets.load(config.data), results.read(workdir)
    model = models.build(config, len(about["training_classes"]))
    sample = analysis.embed_sample(config, model, weights, dataset)
    errors = analysis.count_errors(sample, config.eval.episodes, config.eval.seed)
    split, names = sample.split, sample.split.classes

    sheets = episode.sheets(sample, config.eval.seed)
    if errors.mistakes:
        sheets["mistakes"] = _mistakes(errors.mistakes, split)
    with figure_style([*names, config.method]):
        figures = {name: charts.sheet(sheet) for name, sheet in sheets.items()}
        if curves := _curves(workdir, config):
            figures["curves"] = charts.curves(curves)
        if lines := _beside_published(rows, dataset.name):
            figures["results"] = charts.results(lines)
        figures["tsne"] = charts.tsne(sample.vectors, split, config.eval.seed)
        figures["per_class"] = charts.per_class(errors, names)
        figures["confusion"] = charts.confusion(errors, names)
        pictures = {name: _save(workdir, name, figure) for name, figure in figures.items()}

    html = page.render(
        "report.html",
        title=f"{config.method} on {dataset.name}, recipe {config.recipe}",
        config=config,
        caveat=recipes.caveat(config),
        options=options,
        other_images=dataset.fingerprint != about["fingerprint"],
        tables=_by_episodes(rows),
        published=published.comparisons(dataset.name),
        pictures=pictures,
        task=sample.task,
        split=split,
        image=lambda row: Image.fromarray(split.images[row]),
        errors=errors,
        charts=charts,
    )
    workdir.write("report.html", html.encode())
    say(f"Wrote {workdir.path / 'report.html'}, and its figures in {workdir.path / 'figures'}")


def _curves(workdir: Workdir, config: ConfigDict) -> dict[str, list[dict[str, Any]]]:
    curves = {}
    for stage in stages(config):
        with workdir.checkpoints(stage, read_only=True) as checkpoints:
            if (checkpoint := checkpoints.restore()) and checkpoint.about["curve"]:
                curves[stage] = checkpoint.about["curve"]
    return curves


def _by_episodes(rows: Sequence[results.Row]) -> dict[str, list[tuple[str, results.Row]]]:
    tables: dict[str, list[tuple[str, results.Row]]] = {}
    for row in rows:
        table = tables.setdefault(compare.episodes_in_words(row), [])
        table.append((compare.variant(row, rows), row))
    return tables


def _beside_published(rows: Sequence[results.Row], dataset: str) -> list[Dots]:
    """The run's 5-way results, each from its test with the most episodes."""
    own: dict[str, Dots] = {}
    for row in sorted(rows, key=lambda row: row["episodes"]):
        if row["dataset"] == dataset and published.is_standard(row) and not row["corruption"]:
            scores = {compare.variant(row, rows): row}
            if row["features"] == rows[0]["features"]:
                scores["ProtoNet, same features"] = row["protonet"]
            for label, score in scores.items():
                line = own.setdefault(label, Dots(f"this run: {label}", {}, {}))
                line.accuracy[row["shots"]] = score["accuracy"]
                line.interval[row["shots"]] = score["ci95"]
    theirs = published.comparisons(dataset) if own else []
    return [*own.values(), *(Dots(f"{f.method} ({f.backbone})", f.accuracy, {}) for f in theirs)]


def _mistakes(mistakes: Sequence[analysis.Mistake], split: Split) -> Sheet:
    def tile(row: int) -> Tile:
        return Tile(split.images[row], split.classes[split.labels[row]])

    sheet = []
    for start in range(0, len(mistakes), MISTAKES_PER_ROW):
        line = mistakes[start : start + MISTAKES_PER_ROW]
        sheet.append(("query", [tile(mistake.row) for mistake in line]))
        sheet.append(("taken for", [tile(mistake.rival) for mistake in line]))
    return sheet


def _save(workdir: Workdir, name: str, figure: Figure) -> Image.Image:
    figure.savefig(buffer := io.BytesIO(), format="png")
    workdir.write(f"figures/{name}.png", buffer.getvalue())
    return Image.open(buffer)
