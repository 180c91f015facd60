"""One self-contained page: each photo with its label, its nearest examples and its attention."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fsl_jax.classifier.core import Answer, Classifier
from fsl_jax.classifier.storage import replacing
from fsl_jax.cli.predict.table import Prediction
from fsl_jax.data.readers.images import read_images
from fsl_jax.data.readers.levels import Levels
from fsl_jax.heads.base import Figure
from fsl_jax.report import attention, page

START = b"<title>Classified photos</title>"
MOST_PHOTOS = 10_000
MOST_CONFUSION_CLASSES = 30
PHOTO_SIDE, EXAMPLE_SIDE = 192, 64

Entry = tuple[Prediction, Answer | None]


def condensed(answer: object) -> Answer | None:
    """What a card needs of an answer: as if the winning class were the only one."""
    if not isinstance(answer, Answer):
        return None
    top, by_class = answer.top(1), Figure.CROSS_ATTENTION.value
    extras = {name: x[top] if name == by_class else x for name, x in answer.extras.items()}
    return answer._replace(probabilities=answer.probabilities[top], extras=extras)


def write(
    path: Path,
    classifier: Classifier,
    entries: Sequence[Entry],
    confusion: collections.Counter[tuple[str, str]],
    summary: Sequence[str],
) -> None:
    """Write the page of `entries`. `confusion` counts (true, given) labels over all photos."""
    answered = [(prediction, answer) for prediction, answer in entries if answer]
    answered.sort(key=lambda entry: (entry[0].unknown, entry[0].label, entry[0].ranked[0][1]))
    levels = classifier.examples.levels
    photos = _pictures([prediction.path for prediction, _ in answered], PHOTO_SIDE, levels)
    groups = collections.defaultdict(list)
    for (prediction, answer), photo in zip(answered, photos, strict=True):
        groups[prediction.label].append(_card(classifier, prediction, answer, photo))

    examples, suspects = classifier.examples, classifier.suspects
    rows = {name: row for row, name in enumerate(examples.names)}
    shown = {int(row) for _, answer in answered for row in answer.nearest}
    shown |= {rows[suspect.image] for suspect in suspects}
    pictures = _pictures([examples.names[row] for row in sorted(shown)], EXAMPLE_SIDE, levels)
    labels = sorted({label for pair in confusion for label in pair})
    html = page.render(
        "gallery.html",
        title="Classified photos",
        summary=summary,
        groups=groups,
        examples=examples,
        thumbnails={row: _uri(p) for row, p in zip(sorted(shown), pictures, strict=True) if p},
        suspects=[(rows[suspect.image], suspect) for suspect in suspects],
        confusion=confusion,
        labels=labels if len(labels) <= MOST_CONFUSION_CLASSES else [],
        unreadable=[prediction for prediction, answer in entries if not answer],
        attention=next((set(answer.extras) for _, answer in answered), set()),
    )
    with replacing(path) as partial:
        partial.write_text(html, "utf-8", "backslashreplace")


def _card(
    classifier: Classifier, prediction: Prediction, answer: Answer, photo: Image.Image | None
) -> dict[str, Any]:
    encoder = classifier.network.model.encoder
    return {
        "prediction": prediction,
        "photo": _uri(photo),
        "attention": _uri(photo and attention.overlay(photo, answer.extras, encoder, 0)),
        "nearest": list(zip(answer.nearest.tolist(), answer.similarities.tolist(), strict=True)),
    }


def _pictures(
    paths: Sequence[str | Path], side: int, levels: Levels
) -> Iterator[Image.Image | None]:
    """A thumbnail of each file, or None if it is gone, as a saved classifier's examples may be."""
    for image in read_images(paths, side, levels=levels):
        yield Image.fromarray(image) if isinstance(image, np.ndarray) else None


def _uri(picture: Image.Image | None) -> str:
    return page.data_uri(picture, "jpeg") if picture else ""
