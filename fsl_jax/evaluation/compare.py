"""Markdown tables of results, with paired differences on identical episodes."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from tabulate import tabulate

from fsl_jax.config.loading import flatten
from fsl_jax.errors import UserError
from fsl_jax.evaluation import published, results
from fsl_jax.workdir import Workdir

# Shots are a table's columns. Unlabelled images are drawn apart from the support and the queries,
# so results with and without them still pair up.
TABLE_FIELDS = tuple(
    field for field in results.EPISODE_FIELDS if field not in ("shots", "unlabeled", "distractors")
)


class Entry(NamedTuple):
    """A row of a run's results.json. Entries of one label share a line."""

    label: str
    workdir: Workdir
    row: results.Row
    against: str = ""  # the label to take differences from; by default the table's first
    figure: published.Figure | None = None


Line = dict[int, Entry]  # by shots


def of_runs(paths: Sequence[str]) -> list[Entry]:
    entries = []
    for path in paths:
        workdir = Workdir(path)
        workdir.read_description()
        if not (rows := results.read(workdir)):
            raise UserError(f"The run in {workdir} has no results yet. Its own command resumes it.")
        entries += [Entry(f"{path}: {variant(row, rows)}", workdir, row) for row in rows]
    return entries


def variant(row: results.Row, rows: Sequence[results.Row]) -> str:
    """The method, and the options that set this row apart from its others in `rows`."""
    own, *others = (
        flatten({name: other[name] for name in ("head", "features", "precision")})
        for other in (row, *rows)
        if other["method"] == row["method"]
    )
    options = [f"{k}={v}" for k, v in own.items() if any(other.get(k) != v for other in others)]
    return ", ".join([row["method"], *options, *results.conditions(row)])


def tables(entries: Sequence[Entry], costs: bool = False) -> str:
    """One table for each set of episodes. No difference is ever taken across tables."""
    groups: dict[str, dict[str, Line]] = {}
    for entry in entries:
        lines = groups.setdefault(json.dumps([entry.row[field] for field in TABLE_FIELDS]), {})
        lines.setdefault(entry.label, {})[entry.row["shots"]] = entry
    note = (
        f"Accuracy in percent. {results.INTERVALS} "
        "Differences are paired, and from a table's first line unless another is named."
    )
    if len(groups) > 1:
        note += " Each table has its own episodes, so their lines do not pair up."
    return "\n\n".join([note, *(_table(lines, costs) for lines in groups.values())])


def _table(lines: dict[str, Line], costs: bool) -> str:
    all_shots = sorted({shots for line in lines.values() for shots in line})
    first, cells = next(iter(lines)), []
    for label, line in lines.items():
        entry = line[min(line)]
        against = entry.against if entry.against in lines else first
        reference = {} if against == label else lines[against]
        cells.append({"": label})
        for shots in all_shots:
            cells[-1] |= _scores(shots, line.get(shots), reference.get(shots))
        cells[-1]["against"] = "" if against in (first, label) else against
        if costs:
            cells[-1]["parameters"] = f"{entry.row['parameters']:,}"
            flops = (line[shots].row["flops"] if shots in line else None for shots in all_shots)
            cells[-1]["GFLOPs"] = " / ".join(f"{n / 1e9:.3f}" if n else "-" for n in flops)
        if entry.figure and published.is_standard(entry.row):
            values = (entry.figure.accuracy.get(shots) for shots in all_shots)
            figures = " / ".join(f"{value:.2f}" if value else "-" for value in values)
            cells[-1]["published"] = f"{figures} ({entry.figure.backbone})"

    columns = [name for name in max(cells, key=len) if any(line.get(name) for line in cells)]
    body = [[_escaped(line.get(name, "")) for name in columns] for line in cells]
    title = episodes_in_words(entry.row)
    table = tabulate(body, columns, "github", disable_numparse=True)
    labelled = [(e.label, e.row) for line in lines.values() for e in line.values()]
    listed = "\n".join(f"- {_escaped(note)}" for note in notes(labelled))
    return f"{_escaped(title)}.\n\n{table}\n\n{listed}".rstrip()


def notes(lines: Sequence[tuple[str, results.Row]]) -> list[str]:
    """Each note once, with the labels that it is about unless those are all."""
    about: dict[str, dict[str, None]] = {}
    for label, row in lines:
        for note in row["notes"]:
            about.setdefault(note, {})[label] = None
    count = len({label for label, _ in lines})
    return [
        note if len(labels) == count else f"{'; '.join(labels)}: {note}"
        for note, labels in about.items()
    ]


def _scores(shots: int, entry: Entry | None, reference: Entry | None) -> dict[str, str]:
    accuracy = difference = ""
    if entry:
        accuracy = results.cell(entry.row)
    if entry and reference:
        difference = results.difference(*((e.workdir, e.row) for e in (entry, reference)))
    return {f"{shots}-shot": accuracy, f"{shots}-shot difference": difference}


def episodes_in_words(row: results.Row) -> str:
    """Everything in TABLE_FIELDS, so that a reader sees why two tables are apart."""
    words = [
        f"{row['dataset']} ({row['fingerprint'][:8]})",
        f"{row['split']} classes",
        f"{row['ways']}-way",
        f"{row['queries']} queries per class",
    ]
    if row["dirichlet"]:
        words[-1] += f" on average, in Dirichlet({row['dirichlet']:g}) proportions"
    if row["images_per_class"]:
        words.append(f"{row['images_per_class']:,} images per class")
    if row["labeled_fraction"] < 1:
        words.append(f"{100 * row['labeled_fraction']:g}% of the images labelled")
    return ", ".join([*words, f"{row['episodes']:,} episodes from seed {row['seed']}"])


def _escaped(text: str) -> str:
    """Markdown that reads as the text itself."""
    return re.sub(r"([\\|*`<\[~$&]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))
