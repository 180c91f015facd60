"""One self-contained page, in which a person checks the photos' labels and corrects them."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from PIL import Image

from fsl_jax.classifier import storage
from fsl_jax.classifier.core import ANOMALY, Answer, Classifier
from fsl_jax.cli.predict.table import Prediction
from fsl_jax.data.readers import images
from fsl_jax.data.readers.levels import Levels
from fsl_jax.errors import UserError
from fsl_jax.heads.base import Figure
from fsl_jax.report import attention, page

START = b"<title>Classified photos</title>"
MOST_PHOTOS, MOST_PIXELS = 10_000, 4e8  # the more photos, the smaller each is
MOST_CONFUSION_CLASSES = 30
LARGEST_SIDE, EXAMPLE_SIDE = 640, 64
SUGGESTIONS = 5


class Entry(NamedTuple):
    prediction: Prediction
    answer: Answer | None  # as if the winning class were the only one
    suggested: list[int]  # the likeliest classes


def entry(prediction: Prediction, answer: Answer | None) -> Entry:
    """Just what a card needs."""
    if not answer:
        return Entry(prediction, None, [])
    top, by_class = answer.top(1), Figure.CROSS_ATTENTION.value
    extras = {name: x[top] if name == by_class else x for name, x in answer.extras.items()}
    small = answer._replace(probabilities=answer.probabilities[top], vector=top, extras=extras)
    return Entry(prediction, small, answer.top(SUGGESTIONS).tolist())


def check_target(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The gallery is a web page. Give a name that ends in .html, not {path}.")
    storage.check_target(path, START)


def write(
    path: Path,
    classifier: Classifier,
    entries: Sequence[Entry],
    confusion: collections.Counter[tuple[str, str]],
    summary: Sequence[str],
    worth: Sequence[int],
    threshold: float,
) -> None:
    """Write the page of `entries`, of which those at the places `worth` are to be labelled next.

    `confusion` counts (true, given) labels over all photos.
    """
    answered = {place: own.answer for place, own in enumerate(entries) if own.answer}
    order = sorted(answered, key=lambda place: _rank(entries[place].prediction))
    examples, suspects = classifier.examples, classifier.suspects
    side = int(min((MOST_PIXELS / len(entries)) ** 0.5, LARGEST_SIDE))
    photos = _pictures([entries[place].prediction.path for place in order], side, examples.levels)
    groups = collections.defaultdict(list)
    for place, photo in zip(order, photos, strict=True):
        prediction, _, suggested = entries[place]
        card = _card(classifier, prediction, answered[place], photo, threshold)
        groups[prediction.label].append(card | {"suggested": suggested, "worth": place in worth})

    rows = {name: row for row, name in enumerate(examples.names)}
    shown = {int(row) for answer in answered.values() for row in answer.nearest}
    shown |= {rows[suspect.image] for suspect in suspects}
    names = [examples.names[row] for row in sorted(shown)]
    pictures = _pictures(names, EXAMPLE_SIDE, examples.levels)
    labels = sorted({label for pair in confusion for label in pair})
    html = page.render(
        "gallery.html",
        script="gallery.js",
        title="Classified photos",
        summary=summary,
        groups=groups,
        classes=classifier.classes,
        examples=examples,
        thumbnails={row: _uri(p) for row, p in zip(sorted(shown), pictures, strict=True) if p},
        suspects=[(rows[suspect.image], suspect) for suspect in suspects],
        confusion=confusion,
        labels=labels if len(labels) <= MOST_CONFUSION_CLASSES else [],
        unreadable=[own.prediction for own in entries if not own.answer],
        attention={name for x in answered.values() for name, own in x.extras.items() if own.size},
    )
    with storage.replacing(path) as partial:
        partial.write_text(html, "utf-8", "backslashreplace")


def _rank(prediction: Prediction) -> tuple[Any, ...]:
    return prediction.unknown, prediction.label, prediction.ranked[0][1], -(prediction.anomaly or 0)


def _card(
    classifier: Classifier,
    prediction: Prediction,
    answer: Answer,
    photo: Image.Image | None,
    threshold: float,
) -> dict[str, Any]:
    small = photo and photo.resize((attention.SIDE,) * 2)
    overlay = small and attention.overlay(small, answer.extras, classifier.network.model.encoder, 0)
    width, height = images.sides(prediction.path)
    return {
        "prediction": prediction,
        "shape": round(width / height, 3) if height else 1,
        "photo": _uri(photo),
        "attention": _uri(overlay),
        "heat": _heat(answer.extras.get(ANOMALY, np.empty(0)), threshold),
        "nearest": list(zip(answer.nearest.tolist(), answer.similarities.tolist(), strict=True)),
    }


def _heat(anomaly: np.ndarray, threshold: float) -> str:
    """A pixel for each patch, on one scale for all photos: clear if usual, yellow if far beyond."""
    if not anomaly.size:
        return ""
    heat = ((anomaly - threshold + 2) / 4).clip(0, 1).reshape(round(len(anomaly) ** 0.5), -1)
    colours = colormaps["autumn"](heat, alpha=0.5 * np.minimum(2 * heat, 1), bytes=True)
    return page.data_uri(Image.fromarray(colours))


def _pictures(
    paths: Sequence[str | Path], side: int, levels: Levels
) -> Iterator[Image.Image | None]:
    """A thumbnail of each file, or None if it is gone, as a saved classifier's examples may be."""
    for image in images.read_images(paths, side, False, levels):
        yield Image.fromarray(image) if isinstance(image, np.ndarray) else None


def _uri(picture: Image.Image | None) -> str:
    return page.data_uri(picture, "jpeg") if picture else ""
