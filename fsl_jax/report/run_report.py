"""A finished run -> RUN/report.html, and its figures in RUN/figures."""

from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from fsl_jax.config import loading
from fsl_jax.data import datasets
from fsl_jax.data.table import Split
from fsl_jax.errors import UserError
from fsl_jax.evaluation import compare, published, results
from fsl_jax.report import analysis, charts, episode, page
from fsl_jax.report.charts import Dots, Sheet, Tile
from fsl_jax.report.lettering import figure_style, save
from fsl_jax.runtime.console import say
from fsl_jax.workdir import Workdir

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


def write(
    path: str, overrides: Mapping[str, Any], formats: Sequence[str] = (), out: str = ""
) -> None:
    """Figures are PNG, and in any other `formats`. They go into the run, or the folder `out`."""
    workdir, target = Workdir(path), Workdir(out or path)
    if target.path.exists() and not target.path.is_dir():
        raise UserError(f"{target} is a file. Choose a directory.")
    if not (out or workdir.is_writable()):
        raise UserError(f"{workdir} is read-only. Give --out=DIR for the page and its figures.")
    trained = workdir.trained()
    episodes = {"eval.episodes": min(trained.config.eval.episodes, MOST_EPISODES)}
    network = trained.network.changed(episodes | dict(overrides), also=OPTIONS)
    settings, as_trained = network.settings, trained.network.settings
    dataset = datasets.load_to_test(settings.data, as_trained.data, network.training_classes)
    rows = results.read(workdir)
    # Rows of format 1 do not say whether their data was flawed.
    sound = [row for row in rows if not dataset.flawed or row["fingerprint"] != dataset.fingerprint]
    sample = analysis.embed_sample(network, dataset)
    errors = analysis.count_errors(sample, settings.eval.episodes, settings.eval.seed)
    split, names = sample.split, sample.split.classes

    with figure_style([*names, settings.method]):
        figures = episode.figures(sample, settings.eval.seed)
        if errors.mistakes and sample.has_images:
            figures["mistakes"] = charts.sheet(_mistakes(errors.mistakes, split))
        if curves := workdir.curves():
            figures["curves"] = charts.curves(curves)
        if lines := _beside_published(sound, dataset.name):
            figures["results"] = charts.results(lines)
        figures["tsne"] = charts.tsne(sample.vectors, split, settings.eval.seed)
        if sample.head.module.drawn_as or (
            sample.head.variables.get("params") and not sample.head.module.transductive
        ):
            figures["beside_protonet"] = episode.beside_protonet(
                sample, settings.method, settings.eval.seed
            )
        figures["per_class"] = charts.per_class(errors, names)
        figures["confusion"] = charts.confusion(errors, names)
        pictures = {name: save(target, name, figure, formats) for name, figure in figures.items()}

    html = page.render(
        "report.html",
        title=f"{settings.method} on {dataset.name}, recipe {settings.recipe}",
        config=settings,
        options=loading.flatten(trained.config),
        other_images=dataset.fingerprint != trained.about["fingerprint"],
        tables=_by_episodes(rows),
        published=published.comparisons(dataset.name),
        pictures=pictures,
        task=sample.task,
        split=split,
        image=lambda row: Image.fromarray(split.images[row]),
        has_images=sample.has_images,
        errors=errors,
        charts=charts,
        results=results,
        notes=compare.notes,
    )
    target.write("report.html", html.encode())
    say(f"Wrote {target.path / 'report.html'}, and its figures in {target.path / 'figures'}")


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
                line.interval[row["shots"]] = score.get("ci95_images") or score["ci95"]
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
