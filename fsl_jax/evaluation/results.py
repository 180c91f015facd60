"""results.json, each episode's accuracy beside it, and the table that sums them up."""

import hashlib
import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from tabulate import tabulate

from fsl_jax.workdir import Workdir

Row = dict[str, Any]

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


def read(workdir: Workdir) -> list[Row]:
    exists = (workdir.path / "results.json").exists()
    return workdir.read_json("results.json")["results"] if exists else []


def add(workdir: Workdir, rows: Sequence[Row], accuracies: Sequence[np.ndarray]) -> None:
    """A row replaces that of the same setting. Rows of other settings stay."""
    merged = {row["accuracies"]: row for row in read(workdir)}
    for row, values in zip(rows, accuracies, strict=True):
        setting = json.dumps([row[field] for field in SETTING_FIELDS], sort_keys=True)
        row["accuracies"] = f"episodes/{hashlib.sha256(setting.encode()).hexdigest()[:12]}.npy"
        np.save(buffer := io.BytesIO(), values.astype(np.float32))
        workdir.write(row["accuracies"], buffer.getvalue())
        merged[row["accuracies"]] = row
    workdir.write_json("results.json", {"results": list(merged.values())})


def accuracies(workdir: Workdir, row: Row) -> np.ndarray:
    """Each episode's accuracy in percent."""
    return np.load(io.BytesIO((workdir.path / row["accuracies"]).read_bytes())).astype(float)


def setting(row: Row) -> str:
    """A row's task in words."""
    words = [f"{row['ways']}-way {row['shots']}-shot"]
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
        words.append("transductive" if name == row["method"] else name)
    return words


def table(rows: Sequence[Row]) -> str:
    lines = [
        (
            setting(row),
            f"{row['accuracy']:.2f} +- {row['ci95']:.2f}",
            f"{row['protonet']['accuracy']:.2f} +- {row['protonet']['ci95']:.2f}",
            f"{row['protonet']['difference']:+.2f} +- {row['protonet']['difference_ci95']:.2f}",
        )
        for row in rows
    ]
    headers = ("", rows[0]["method"], "ProtoNet, same features", "paired difference")
    return tabulate(lines, headers, disable_numparse=True)
