"""Results -> tables of means over seeds, with paired differences on identical episodes."""

import itertools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsl_jax.config.loading import flatten
from fsl_jax.errors import UserError
from fsl_jax.evaluation import published, results, seeds, timing
from fsl_jax.evaluation.results import Summary
from fsl_jax.workdir import Workdir

# Shots are a table's columns. Unlabelled images are drawn apart from the support and the queries,
# so results with and without them still pair up.
TABLE_FIELDS = tuple(
    field for field in results.EPISODE_FIELDS if field not in ("shots", "unlabeled", "distractors")
)


class Entry(NamedTuple):
    """A row of a run's results.json. Entries of one label share a line, and are its seeds."""

    label: str
    workdir: Workdir
    row: results.Row
    against: str = ""  # the label to take differences from; by default the table's first
    figure: published.Figure | None = None
    seconds: float | None = None  # per query


class Cell(NamedTuple):
    """A line's result at one number of shots."""

    accuracy: Summary  # of the mean over seeds
    seeds: int
    spread: float | None  # the standard deviation between seeds
    difference: Summary | None
    flops: int | None
    seconds: float | None


class Line(NamedTuple):
    label: str
    cells: dict[int, Cell]  # by shots; empty for a method that has only its published figure
    against: str = ""  # if its differences are not from the first line
    parameters: int | None = None
    figure: published.Figure | None = None


class Table(NamedTuple):
    """The results on one set of episodes. No difference is ever taken across tables."""

    title: str
    lines: list[Line]
    notes: list[str]
    row: results.Row  # any of its rows, for the fields that they share

    @property
    def shots(self) -> list[int]:
        return sorted({shots for line in self.lines for shots in line.cells})


def of_runs(paths: Sequence[str]) -> list[Entry]:
    """Runs that differ only in their training seed get one label."""
    groups: dict[tuple[str, int], dict[int, str]] = {}
    for path in dict.fromkeys(itertools.chain(*map(_runs_under, paths))):
        about = Workdir(path).read_description()
        seed, experiment = about["config"].get("seed", 0), seeds.experiment_of(about)
        copy = next(n for n in itertools.count() if seed not in groups.get((experiment, n), {}))
        groups.setdefault((experiment, copy), {})[seed] = path
    entries, names = [], [_common_name(list(group.values())) for group in groups.values()]
    for name, group in zip(names, groups.values(), strict=True):
        name = ", ".join(group.values()) if names.count(name) > 1 else name
        rows = [(Workdir(path), row) for path in group.values() for row in _rows(path)]
        every = [row for _, row in rows]
        entries += [Entry(f"{name}: {variant(row, every)}", at, row) for at, row in rows]
    return entries


def timed(entries: Sequence[Entry]) -> list[Entry]:
    """With the time per query, which one seed of each line gives."""
    seconds: dict[tuple[str, str], float | None] = {}
    keys = [
        (entry.label, json.dumps([entry.row[f] for f in timing.TASK_FIELDS])) for entry in entries
    ]
    for key, entry in zip(keys, entries, strict=True):
        if key not in seconds:
            seconds[key] = timing.seconds_per_query(entry.workdir, entry.row)
    return [entry._replace(seconds=seconds[key]) for key, entry in zip(keys, entries, strict=True)]


def variant(row: results.Row, rows: Sequence[results.Row]) -> str:
    """The method, and the options that set this row apart from its others in `rows`."""
    own, *others = (
        flatten({name: other[name] for name in ("head", "features", "precision")})
        for other in (row, *rows)
        if other["method"] == row["method"]
    )
    options = [f"{k}={v}" for k, v in own.items() if any(other.get(k) != v for other in others)]
    return ", ".join([row["method"], *options, *results.conditions(row)])


def tables(entries: Sequence[Entry], quoted: Sequence[str] = ()) -> list[Table]:
    """One for each set of episodes. `quoted` names methods to add by their published figures."""
    groups: dict[str, dict[str, dict[int, list[Entry]]]] = {}
    for entry in entries:
        lines = groups.setdefault(json.dumps([entry.row[field] for field in TABLE_FIELDS]), {})
        lines.setdefault(entry.label, {}).setdefault(entry.row["shots"], []).append(entry)
    return [_table(lines, quoted) for lines in groups.values()]


def _table(by_label: Mapping[str, Mapping[int, list[Entry]]], quoted: Sequence[str]) -> Table:
    first, lines = next(iter(by_label)), []
    for label, line in by_label.items():
        entry = line[min(line)][0]
        against = entry.against if entry.against in by_label else first
        reference = {} if against == label else by_label[against]
        cells = {shots: _cell(own, reference.get(shots, [])) for shots, own in line.items()}
        figure = entry.figure if published.is_standard(entry.row) else None
        against = "" if against in (first, label) else against
        lines.append(Line(label, cells, against, entry.row["parameters"], figure))
    if published.is_standard(entry.row):
        figures = filter(None, (published.find(entry.row["dataset"], name, "") for name in quoted))
        lines += [Line(f"{f.method} (published figure only)", {}, figure=f) for f in figures]
    every = [(e.label, e.row) for line in by_label.values() for own in line.values() for e in own]
    return Table(episodes_in_words(entry.row), lines, notes(every), entry.row)


def _cell(own: Sequence[Entry], reference: Sequence[Entry]) -> Cell:
    runs, others = ([(e.workdir, e.row) for e in entries] for entries in (own, reference))
    spread = float(np.std([e.row["accuracy"] for e in own], ddof=1)) if own[1:] else None
    difference = results.summary(runs, others) if others else None
    accuracy = results.summary(runs) if own[1:] else results.stored(own[0].row)
    return Cell(accuracy, len(own), spread, difference, own[0].row["flops"], own[0].seconds)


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


def episodes_in_words(row: results.Row) -> str:
    """Everything in TABLE_FIELDS, so that a reader sees why two tables are apart."""
    source = f"{row['source']}, " if row.get("source") else ""
    words = [f"{row['dataset']} ({source}{row['fingerprint'][:8]})", f"{row['split']} classes"]
    words += (
        [f"{row['ways']}-way", f"{row['queries']} queries per class"]
        if row["ways"]
        else [results.VARYING]
    )
    if row["dirichlet"]:
        words[-1] += f" on average, in Dirichlet({row['dirichlet']:g}) proportions"
    if row["images_per_class"]:
        words.append(f"{row['images_per_class']:,} images per class")
    if row["labeled_fraction"] < 1:
        words.append(f"{100 * row['labeled_fraction']:g}% of the images labelled")
    return ", ".join([*words, f"{row['episodes']:,} episodes from seed {row['seed']}"])


def _runs_under(path: str) -> list[str]:
    """A folder of runs, such as a sweep's, stands for those that have results."""
    if "://" in path or Path(path, "config.json").exists():
        return [path]
    return sorted(str(file.parent) for file in Path(path).rglob("results.json")) or [path]


def _rows(path: str) -> list[results.Row]:
    if not (rows := results.read(workdir := Workdir(path))):
        raise UserError(f"The run in {workdir} has no results yet. Its own command resumes it.")
    return rows


def _common_name(paths: list[str]) -> str:
    shared = os.path.commonprefix(paths)  # noqa: RUF071 (as in runs/seed-*)
    return f"{shared}*" if paths[1:] else shared
