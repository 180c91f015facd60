"""results.json, each episode's accuracy beside it, and the table that sums them up."""

import hashlib
import io
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

from fsl_jax.evaluation.intervals import Outcome, mean_and_interval
from fsl_jax.runtime import signals
from fsl_jax.workdir import Workdir

Row = dict[str, Any]
Run = tuple[Workdir, Row]

EPISODE_FIELDS = (  # rows that agree in these were tested on the same episodes
    "fingerprint",
    "split",
    "ways",
    "shots",
    "queries",
    "episodes",
    "seed",
    "images_per_class",
    "unlabeled",
    "distractors",
    "labeled_fraction",
    "dirichlet",
)
SETTING_FIELDS = (*EPISODE_FIELDS, "corruption", "head", "features", "transductive", "precision")
VARYING = "varying ways and shots"  # of a row whose `ways` and `shots` are 0
ARRAYS = ("accuracies", "influences")  # of an `Outcome`, each in a file
ACCURACY = ("accuracy", "ci95", "ci95_images")  # the fields of an `Outcome.summary`
DIFFERENCE = ("difference", "difference_ci95", "difference_ci95_images")
INTERVALS = (
    "Intervals are 95% ones that cover the choice of test images and of episodes (ci95_images). "
    "In brackets is the papers' interval, which covers the episodes alone (ci95)."
)


class Summary(NamedTuple):
    mean: float
    ci95: float
    ci95_images: float | None  # which rows of format 1 lack


def read(workdir: Workdir) -> list[Row]:
    """A row of format 1 has no notes, and no interval over images."""
    if not (workdir.path / "results.json").exists():
        return []
    return [
        {"notes": [row["caveat"]] if row.get("caveat") else [], "comparable": True} | row
        for row in workdir.read_json("results.json")["results"]
    ]


def add(workdir: Workdir, rows: Sequence[Row], outcomes: Sequence[Outcome]) -> None:
    """A row replaces that of the same setting. Rows of other settings stay."""
    merged = {row["accuracies"]: row for row in read(workdir)}
    for row, outcome in zip(rows, outcomes, strict=True):
        setting = json.dumps([row[field] for field in SETTING_FIELDS], sort_keys=True)
        stem = f"episodes/{hashlib.sha256(setting.encode()).hexdigest()[:12]}"
        row |= {"accuracies": f"{stem}.npy", "influences": f"{stem}-images.npy"}
        for field in ARRAYS:
            np.save(buffer := io.BytesIO(), getattr(outcome, field).astype(np.float32))
            workdir.write(row[field], buffer.getvalue())
        merged[row["accuracies"]] = row
    workdir.write_json("results.json", {"results": list(merged.values())})
    signals.note_progress()


def accuracies(workdir: Workdir, row: Row) -> np.ndarray:
    """Each episode's accuracy in percent."""
    return _array(workdir, row["accuracies"])


def stored(row: Row) -> Summary:
    return Summary(*map(row.get, ACCURACY))  # type: ignore[arg-type]


def summary(runs: Sequence[Run], less: Sequence[Run] = ()) -> Summary:
    """Of the mean of some rows, less that of others. All must be of the same episodes."""

    def combined(field: str) -> Any:
        own, others = ([_array(at, row[field]) for at, row in side] for side in (runs, less))
        return np.mean(own, 0) - (np.mean(others, 0) if others else 0)

    if all("influences" in row for _, row in (*runs, *less)):
        return Summary(*Outcome(*map(combined, ARRAYS)).summary())
    return Summary(*mean_and_interval(combined("accuracies")), None)


def _array(workdir: Workdir, name: str) -> np.ndarray:
    return np.load(io.BytesIO((workdir.path / name).read_bytes())).astype(float)


def worded(mean: float, over_episodes: float, over_images: float | None, sign: str = "") -> str:
    """As `INTERVALS` explains it."""
    wide = "" if over_images is None else f" +- {over_images:.2f}"
    return f"{mean:{sign}.2f}{wide} ({over_episodes:.2f})"


def cell(scores: Row, fields: Sequence[str] = ACCURACY) -> str:
    mean, narrow, wide = fields
    return worded(scores[mean], scores[narrow], scores.get(wide), "+" * (fields == DIFFERENCE))


def setting(row: Row) -> str:
    """A row's task in words."""
    words = [f"{row['ways']}-way {row['shots']}-shot" if row["ways"] else VARYING]
    if row["dirichlet"]:
        words.append(f"Dirichlet({row['dirichlet']:g}) queries")
    return ", ".join(words + conditions(row))


def conditions(row: Row) -> list[str]:
    """What a row had besides its labelled images, or what was done to them."""
    words = []
    if row["unlabeled"]:
        words.append(f"{row['unlabeled']} unlabelled")
    if row["distractors"]:
        words.append(f"{row['distractors']} distractors")
    if row["corruption"]:
        words.append(row["corruption"])
    if name := row["transductive"]:
        words.append(name if name == "self_training" else "transductive")
    return words


def table(rows: Sequence[Row]) -> str:
    lines = [
        (setting(row), cell(row), cell(row["protonet"]), cell(row["protonet"], DIFFERENCE))
        for row in rows
    ]
    headers = ("", rows[0]["method"], "ProtoNet, same features", "paired difference")
    return tabulate(lines, headers, disable_numparse=True)


def by_dataset(rows: Sequence[Row]) -> str:
    """A line for each dataset, and a column for each task."""
    lines: dict[str, dict[str, str]] = {}
    for row in rows:
        name = " ".join([row["dataset"], row["source"]]).strip()
        lines.setdefault(row["fingerprint"], {"": name})[setting(row)] = cell(row)
    return tabulate(lines.values(), "keys", disable_numparse=True)
