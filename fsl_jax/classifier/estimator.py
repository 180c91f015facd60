"""The classifier with scikit-learn's conventions."""

import collections
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d

from fsl_jax.classifier import advice, fine_tuning, given, storage
from fsl_jax.classifier.core import Answer, Classifier
from fsl_jax.classifier.embedding import Photo, unadapted
from fsl_jax.classifier.examples import name_of
from fsl_jax.data.readers.images import Source, UnreadableImage, levels_of
from fsl_jax.errors import UserError, some
from fsl_jax.runtime.caches import compilation_cache


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Classifies photos from a few examples of each class, with no training.

    Images are paths, folders, open files, PIL images or arrays, of any sizes. docs/photos.md has
    more.

    Args:
        model: A hub name, a folder with its weights, a finished run, or a saved classifier, of
            which `fit` uses the network alone, while `partial_fit` adds to its examples. None is
            SigLIP 2 joined with DINOv2-small.
        head: Any head's name. None is the run's own, or `auto` on pretrained weights.
        options: Options under `head` and `features`, as in `{"features.size": 112}`.
        unknown: Above 0, `predict` gives `unknown_label` for a photo unlike all examples. This is
            about the share of photos of known classes that get it too.
        unknown_label: Also the answer for a photo that cannot be read.
        transductive: Let the photos of one call inform each other.
        fine_tune: Let `fit` adapt the network, if examples that it holds out say that this helps.

    Attributes:
        classes_: The labels, sorted, in the order of `predict_proba`'s columns.
        leave_one_out_accuracy_: On the examples, from 0 to 1. NaN if each class has only one.
        suspects_: Examples that look mislabelled, each with `image`, `label` and `looks_like`.
        fine_tuning_: After fine-tuning, a sentence on whether it was kept.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        head: str | None = None,
        options: Mapping[str, Any] | None = None,
        unknown: float = 0.0,
        unknown_label: Any = "unknown",
        transductive: bool = False,
        fine_tune: bool = False,
    ) -> None:
        self.model = model
        self.head = head
        self.options = options
        self.unknown = unknown
        self.unknown_label = unknown_label
        self.transductive = transductive
        self.fine_tune = fine_tune

    @compilation_cache()
    def fit(self, X: Any = (), y: Any = None, classes: Any = None) -> Self:
        """Learn the examples `X` with the labels `y`, and forget any others.

        Without `y`, all are of one class. Further `classes` are known by their names alone.
        """
        opened, (sources, labels) = self._open(), given.examples(X, y)
        if self.fine_tune:
            fine_tuning.check(opened.is_auto, list(collections.Counter(labels).values()))
        empty = Classifier(opened.embedder, opened.is_auto, names=opened.names, seen=opened.seen)
        classifier = _grown(empty, sources, labels, classes)
        if self.fine_tune:
            photos = {name_of(source, place): source for place, source in enumerate(sources)}
            classifier, self.fine_tuning_ = fine_tuning.fine_tuned(classifier, photos)
        return self._take(classifier)

    @compilation_cache()
    def partial_fit(self, X: Any, y: Any = None, classes: Any = None) -> Self:
        """Add examples, of old or new classes. A photo that is one already gets its new label."""
        so_far = self._classifier if hasattr(self, "classes_") else self._open()
        return self._take(_grown(so_far, *given.examples(X, y, so_far.classes), classes))

    @compilation_cache()
    def forget(self, X: Any = (), classes: Any = None) -> Self:
        """Remove the examples `X`, and whole `classes`. A path may be of a file that is gone."""
        check_is_fitted(self)
        gone = [X] if isinstance(X, str | os.PathLike) else given.sources(X)
        return self._take(self._classifier.minus(gone, given.labels(classes)).named()[0])

    @compilation_cache()
    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        threshold = self._classifier.threshold(self.unknown)
        if (refusing := threshold < np.inf) and self.unknown_label in self._classifier.classes:
            raise UserError(f"A class is named {self.unknown_label!r}. Set another unknown_label.")
        chosen = [
            int(answer.top(1)[0]) if answer and not answer.is_unknown(threshold) else -1
            for answer in self._answers(X, refusing)
        ]
        if not refusing and -1 not in chosen:
            return self.classes_[chosen]
        return self._with_unknown()[chosen]

    @compilation_cache()
    def anomaly(self, X: Any) -> np.ndarray:
        """How unlike the examples each photo is, in standard deviations above their own mean."""
        check_is_fitted(self)
        return np.array([answer.anomaly if answer else np.nan for answer in self._answers(X, True)])

    @compilation_cache()
    def worth_labelling(self, X: Any, count: int = 10) -> np.ndarray:
        """The places in `X` of the photos whose labels would teach most, the best first."""
        check_is_fitted(self)
        shortlist = advice.Shortlist(count)
        for place, answer in enumerate(self._answers(X, len(self.classes_) == 1)):
            if answer:
                shortlist.add(place, answer)
        return np.array(shortlist.chosen(), int)

    @compilation_cache()
    def transform(self, X: Any) -> np.ndarray:
        """The network's vectors [photos, channels]. It needs no `fit`."""
        fitted, sources = hasattr(self, "classes_"), given.sources(X)
        classifier = self._classifier if fitted else self._open()
        levels = levels_of(lambda: sources, classifier.examples.ranges)
        rows = []
        for place, photo in enumerate(classifier.embedder(sources, levels, strict=True)):
            if isinstance(photo, UnreadableImage):
                raise UserError(f"{name_of(sources[place], place)} {photo.reason}.")
            if isinstance(photo, Photo):
                rows.append(unadapted(classifier.network, photo.tokens[None])[0].mean(0))
        return np.array(rows) if rows else np.empty((0, classifier.network.token_shape[-1]))

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """As a step of a pipeline."""
        return self.fit(sources := given.sources(X), y).transform(sources)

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
        labels = [*self._classifier.classes, self.unknown_label]
        alike = isinstance(labels[0], str) == isinstance(self.unknown_label, str)
        return np.array(labels, None if alike else object)

    def _open(self) -> Classifier:
        return storage.open_classifier(self.model, self.head, self.options or {})

    def _take(self, classifier: Classifier) -> Self:
        self.leave_one_out_accuracy_ = classifier.leave_one_out_accuracy
        self.suspects_ = classifier.suspects
        self.classes_ = np.array(classifier.classes)
        self._classifier = classifier
        return self

    def _answers(self, X: Any, anomaly: bool = False) -> Iterator[Answer | None]:
        sources, faults = given.sources(X), []
        answers = self._classifier.classify(sources, self.transductive, anomaly)
        for place, answer in enumerate(answers):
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


def _grown(so_far: Classifier, sources: list[Source], labels: list[Any], more: Any) -> Classifier:
    grown, changes = so_far.plus(sources, labels, given.labels(more))
    grown, notes = grown.named()
    for note in (*changes.notes(), *notes):
        warnings.warn(note, stacklevel=4)
    if not grown.examples.labels:
        grown.check_hope()
    return grown
