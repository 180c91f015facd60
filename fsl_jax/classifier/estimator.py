"""The classifier with scikit-learn's conventions."""

import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from fsl_jax.backbones import pretrained
from fsl_jax.classifier import storage
from fsl_jax.classifier.core import Answer, Classifier
from fsl_jax.classifier.examples import name_of
from fsl_jax.data.readers.images import Source
from fsl_jax.errors import UserError, some
from fsl_jax.runtime.caches import compilation_cache


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Classifies photos from a few examples of each class, with no training.

    Images are paths, PIL images or arrays [H, W, 3], of any sizes. docs/photos.md has more.

    Args:
        model: A hub name, a folder with its weights, a finished run, or a saved classifier, of
            which `fit` uses the network alone, while `partial_fit` adds to its examples.
        head: Any head's name. None is the run's own, or `ridge` on pretrained weights.
        options: Options under `head` and `features`, as in `{"features.size": 112}`.
        unknown: Above 0, `predict` gives `unknown_label` for a photo unlike all examples. This is
            about the share of photos of known classes that get it too.
        unknown_label: Also the answer for a photo that cannot be read.
        transductive: Let the photos of one call inform each other, by self-training.

    Attributes:
        classes_: The labels, sorted, in the order of `predict_proba`'s columns.
        leave_one_out_accuracy_: On the examples, from 0 to 1. NaN if each class has only one.
        suspects_: Examples that look mislabelled, each with `image`, `label` and `looks_like`.
    """

    def __init__(
        self,
        model: str | Path = pretrained.DEFAULT,
        head: str | None = None,
        options: Mapping[str, Any] | None = None,
        unknown: float = 0.0,
        unknown_label: Any = "unknown",
        transductive: bool = False,
    ) -> None:
        self.model = model
        self.head = head
        self.options = options
        self.unknown = unknown
        self.unknown_label = unknown_label
        self.transductive = transductive

    @compilation_cache()
    def fit(self, X: Any, y: Any) -> Self:
        """Learn the examples `X` with the labels `y`, and forget any others."""
        return self._take(Classifier(self._open().network).plus(_sources(X), _labels(y)))

    @compilation_cache()
    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Add examples, of old or new classes. `classes` is not needed, and is ignored."""
        so_far = self._classifier if hasattr(self, "classes_") else self._open()
        return self._take(so_far.plus(_sources(X), _labels(y)))

    @compilation_cache()
    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        least = self._classifier.least_similarity(self.unknown)
        if self.unknown and self.unknown_label in self._classifier.examples.classes:
            raise UserError(f"A class is named {self.unknown_label!r}. Set another unknown_label.")
        chosen = [
            int(answer.top(1)[0]) if answer and answer.similarities[0] >= least else -1
            for answer in self._answers(X)
        ]
        if not self.unknown and -1 not in chosen:
            return self.classes_[chosen]
        return self._with_unknown()[chosen]

    @compilation_cache()
    def predict_proba(self, X: Any) -> np.ndarray:
        """[photos, classes]. A photo that cannot be read gives a warning, and a row of NaN."""
        check_is_fitted(self)
        missing = np.full(len(self.classes_), np.nan)
        rows = [answer.probabilities if answer else missing for answer in self._answers(X)]
        return np.reshape(rows, (-1, len(self.classes_)))

    def predict_top_k(self, X: Any, k: int = 3) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest labels [photos, k], and their probabilities."""
        if k < 1:
            raise UserError(f"k must be at least 1, not {k}.")
        probabilities = self.predict_proba(X)
        order = np.argsort(-probabilities, 1, kind="stable")[:, :k]
        top = np.take_along_axis(probabilities, order, 1)
        if (unread := np.isnan(top)).any():
            return self._with_unknown()[np.where(unread, -1, order)], top
        return self.classes_[order], top

    def save(self, path: str | Path) -> None:
        """One file with the network and the examples' features. `fsl-jax predict` reads it too."""
        check_is_fitted(self)
        storage.save(self._classifier, path)

    @classmethod
    def load(cls, path: str | Path, **params: Any) -> Self:
        """Open a saved classifier. `params` go to the constructor, as the file holds none."""
        loaded = cls(path, **params)
        if not Path(path).expanduser().is_file():
            raise UserError(f"There is no saved classifier {Path(path).resolve()}.")
        return loaded._take(loaded._open())

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy. scikit-learn's own fails on numbers as labels beside a textual unknown."""
        hits = [a == b for a, b in zip(self.predict(X).tolist(), column_or_1d(y), strict=True)]
        return float(np.average(hits, weights=sample_weight))

    def _with_unknown(self) -> np.ndarray:
        labels = [*self._classifier.examples.classes, self.unknown_label]
        alike = isinstance(labels[0], str) == isinstance(self.unknown_label, str)
        return np.array(labels, None if alike else object)

    def _open(self) -> Classifier:
        return storage.open_classifier(self.model, self.head, self.options or {})

    def _take(self, classifier: Classifier) -> Self:
        self.leave_one_out_accuracy_ = classifier.leave_one_out_accuracy
        self.suspects_ = classifier.suspects
        self.classes_ = np.array(classifier.examples.classes)
        self._classifier = classifier
        return self

    def _answers(self, X: Any) -> Iterator[Answer | None]:
        sources, faults = _sources(X), []
        for place, answer in enumerate(self._classifier.classify(sources, self.transductive)):
            if not isinstance(answer, Answer):
                faults.append(f"{name_of(sources[place], place)} {answer.reason}")
            yield answer if isinstance(answer, Answer) else None
        if faults and len(faults) == len(sources):
            raise UserError(f"No image could be read: {some(faults)}.")
        if faults:
            warnings.warn(f"Not classified: {some(faults, 50)}.", stacklevel=3)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.string = False, True
        return tags


def _sources(images: Any) -> list[Source]:
    """One photo by itself counts as a list of one."""
    shape: tuple[int, ...] = getattr(images, "shape", ())
    in_colour = len(shape) == 3 and shape[2] in (1, 3, 4)
    if in_colour or isinstance(images, str | bytes | os.PathLike | Image.Image):
        return [images]
    if len(shape) == 2 and (hasattr(images, "columns") or np.asarray(images).dtype.kind in "OSU"):
        if shape[1] != 1:
            raise UserError(f"The images are a table of {shape[1]} columns. Give one column.")
        return list(np.asarray(images)[:, 0])
    if len(shape) == 3 and shape[0] == 3:
        raise UserError(
            f"Shape {tuple(shape)} may be one image with its channels first, or three grey ones. "
            "Put the channels last, or give a list."
        )
    return list(images)


def _labels(labels: Any) -> list[Any]:
    labels = column_or_1d(labels)
    with warnings.catch_warnings(action="ignore"):  # few examples per class are no accident here
        check_classification_targets(labels)
    return list(labels.tolist())
