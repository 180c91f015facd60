"""A network and its examples. The command line and `FewShotClassifier` are both thin around it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fsl_jax.classifier import names, patches, transduction
from fsl_jax.classifier.audit import DOUBTFUL, Audit
from fsl_jax.classifier.auto import Auto, Linear
from fsl_jax.classifier.by_head import ByHead
from fsl_jax.classifier.calibration import softmax
from fsl_jax.classifier.embedding import Embedder, Photo, unadapted
from fsl_jax.classifier.examples import (
    NO_EXAMPLES,
    Changes,
    Examples,
    Label,
    check_classes,
    unit_vectors,
)
from fsl_jax.classifier.names import Names
from fsl_jax.classifier.novelty import Novelty
from fsl_jax.data.readers.images import Source, UnreadableImage
from fsl_jax.errors import UserError, some
from fsl_jax.model.network import Network

AUTO, ANOMALY = "auto", "anomaly"  # a head's name, and an extra's
NEAREST = 3
USUAL_UNKNOWN = 0.05


class Answer(NamedTuple):
    probabilities: np.ndarray  # [N]
    vector: np.ndarray  # [C], of unit length
    nearest: np.ndarray  # the rows of the most similar examples, the nearest first
    similarities: np.ndarray  # to those
    is_example: bool
    anomaly: float  # how unlike the examples it is, if that was asked for; else minus infinity
    extras: dict[str, np.ndarray]  # to draw: a head's attention, and each patch's anomaly

    def top(self, count: int) -> np.ndarray:
        return np.argsort(-self.probabilities, kind="stable")[:count]

    def is_unknown(self, threshold: float) -> bool:
        return self.anomaly > threshold and not self.is_example


class Suspect(NamedTuple):
    """An example that looks mislabelled."""

    image: str
    label: Any
    looks_like: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Classifier:
    embedder: Embedder
    is_auto: bool  # or else the network's own head decides
    examples: Examples = NO_EXAMPLES
    declared: tuple[Any, ...] = ()  # classes that count with or without examples
    names: Names = dataclasses.field(default_factory=Names)
    seen: frozenset[str] = frozenset()  # the digests of the photos that it was fine-tuned on
    stored: tuple[Linear | None, Audit] | None = None  # what a file holds of the fit

    @property
    def network(self) -> Network:
        return self.embedder.network

    @property
    def head_name(self) -> str:
        return AUTO if self.is_auto else self.network.settings.head.name

    @functools.cached_property
    def classes(self) -> list[Any]:
        return sorted({*self.examples.classes, *self.declared})

    def changed(self, **fields: Any) -> Classifier:
        return dataclasses.replace(self, stored=None, **fields)

    def plus(
        self, sources: Sequence[Source], labels: Sequence[Label], classes: Iterable[Label] = ()
    ) -> tuple[Classifier, Changes]:
        """With more examples, and with `classes` that need none. `named` should follow."""
        declared = tuple(dict.fromkeys((*self.declared, *classes)))
        check_classes([*self.classes, *labels, *declared])
        examples, changes = self.examples.plus(self.embedder, sources, labels)
        return self.changed(examples=examples, declared=declared), changes

    def minus(self, sources: Sequence[Source], classes: Sequence[Label] = ()) -> Classifier:
        """Without these photos, and without these whole classes."""
        if others := [label for label in classes if label not in self.classes]:
            raise UserError(f"There is no class {others[0]!r} to forget.")
        rows = self.examples.find(self.embedder, sources)
        rows += [row for row, label in enumerate(self.examples.labels) if label in classes]
        declared = tuple(label for label in self.declared if label not in classes)
        return self.changed(examples=self.examples.without(rows), declared=declared)

    def named(self) -> tuple[Classifier, list[str]]:
        """With vectors for its classes' names where it has a use for them, and any notes."""
        if not self.classes:
            raise UserError("That leaves no examples, and no classes.")
        if len(self.classes) < 2 or not (self.is_auto or self._bare):
            return self, []
        try:
            return self.changed(names=self.names.of(self.network, self.classes)), []
        except UserError as error:
            if not self.examples.labels:
                raise
            return self, [f"New classes' names are not used. {error}"]

    @property
    def hopeless(self) -> list[Any]:
        """The classes that no photo can get: they have no examples, and names cannot stand in."""
        return [] if self.names.vectors.keys() >= set(self.classes) else self._bare

    def check_hope(self) -> None:
        if not self.examples.labels and len(self.classes) < 2:
            raise UserError("Without examples, give at least two classes.")
        if self.hopeless:
            nameless = [label for label in self.classes if label not in self.names.vectors]
            cause = (
                f"all classes need names in words, unlike {some(nameless, 3)}"
                if names.text_source(self.network)
                else "the model needs a text tower, as SigLIP has"
            )
            raise UserError(f"There are no examples of {some(self.hopeless)}. For that, {cause}.")

    @functools.cached_property
    def judge(self) -> Auto | ByHead | None:
        """What decides among the classes that have examples, if there are several."""
        linear, audit = self.stored or (None, None)
        if len(self.examples.classes) < 2:
            return None
        if not self.is_auto:
            return ByHead(self.network, self.examples, self._plain, audit)
        stored = (linear, audit) if linear and audit else None
        return Auto(self.examples, names.widths(self.network), self.names, self.seen, stored)

    @property
    def audit(self) -> Audit:
        return self.judge.audit if self.judge else Audit.of(self.examples.indices)

    @property
    def leave_one_out_accuracy(self) -> float:
        """From 0 to 1; NaN if no example can be tested."""
        hits = (self.audit.guess == self.examples.indices)[self.audit.guess >= 0]
        return float(hits.mean()) if len(hits) else np.nan

    @property
    def suspects(self) -> list[Suspect]:
        """The examples that look mislabelled, the most doubtful first."""
        e, (guess, probability, _) = self.examples, self.audit
        return [
            Suspect(e.names[row], e.labels[row], e.classes[guess[row]])
            for row in np.argsort(probability, kind="stable")
            if probability[row] < DOUBTFUL and guess[row] != e.indices[row]
        ]

    def threshold(self, unknown: float) -> float:
        """The anomaly above which a photo is unknown. With one class there always is one."""
        share = unknown or (USUAL_UNKNOWN if len(self.classes) == 1 else 0)
        return self._novelty.threshold(share) if share else np.inf

    def classify(
        self, sources: Sequence[Source], transductive: bool = False, anomaly: bool = False
    ) -> Iterator[Answer | UnreadableImage]:
        """An answer or an error for each photo, in order. Only transduction holds them all."""
        size = self.judge.photos_per_call if self.judge else 1
        if by_head := self.network.model.head.transductive:
            size = len(sources)
        if by_head or transductive:
            floats = math.prod(self.network.token_shape) + 8 * len(self.classes)
            transduction.check_size(len(sources), 4 * floats)
        found = self.embedder(sources, self.examples.levels, "classify")
        alone = functools.partial(self.answers, anomaly=anomaly)
        batches = itertools.batched(found, max(size, 1))
        answers = (own for batch in batches for own in _around_errors(alone, batch))
        return _around_errors(self.together, list(answers)) if transductive else answers

    def answers(self, photos: Sequence[Photo], anomaly: bool = False) -> list[Answer]:
        e, answers = self._plain, []
        vectors = unit_vectors(unadapted(self.network, np.stack([x.tokens for x in photos])))
        logits, extras = self.judge(photos) if self.judge else (np.zeros((len(photos), 1)), {})
        probabilities = self._among_all(softmax(logits), vectors)
        for i, (photo, vector) in enumerate(zip(photos, vectors, strict=True)):
            similarity, score = e.vectors.reshape(-1, len(vector)) @ vector, -np.inf
            nearest = np.argsort(-similarity)[:NEAREST].copy()
            own = {name: values[i] for name, values in extras.items()}
            if is_example := photo.digest in e.label_of:  # a person's label holds
                probabilities[i] = [label == e.label_of[photo.digest] for label in self.classes]
            if anomaly:
                score, own[ANOMALY] = self._novelty(similarity, photo.patches)
            near = nearest, similarity[nearest]
            answers.append(Answer(probabilities[i], vector, *near, is_example, score, own))
        return answers

    def together(self, answers: Sequence[Answer]) -> list[Answer]:
        """The answers, once the photos have informed each other."""
        if self.network.model.head.transductive or len(answers) < 2:
            return list(answers)
        e, vectors = self._plain, np.stack([answer.vector for answer in answers])
        refined = transduction.refined(
            np.stack([answer.probabilities for answer in answers]),
            vectors,
            e.vectors.reshape(-1, vectors.shape[1]),
            np.searchsorted(self.classes, e.labels),
            1 - patches.same_scene(e),
        )
        pairs = zip(answers, refined, strict=True)
        return [x if x.is_example else x._replace(probabilities=own) for x, own in pairs]

    def _among_all(self, probabilities: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """A class without examples gets what the names give it, and the others share the rest."""
        if not self._bare:
            return probabilities
        bare, every = np.isin(self.classes, self._bare), np.zeros((len(vectors), len(self.classes)))
        if not self.hopeless:
            every[:, bare] = softmax(self.names.logits(vectors, self.classes))[:, bare]
        every[:, ~bare] = (1 - every.sum(1, keepdims=True)).clip(min=0) * probabilities
        return every

    @functools.cached_property
    def _bare(self) -> list[Any]:
        return sorted(set(self.declared) - set(self.examples.classes))

    @functools.cached_property
    def _novelty(self) -> Novelty:
        if len(self.examples.labels) < 2:
            raise UserError("Telling unknown photos from others needs at least two examples.")
        if self._bare and not self.hopeless:
            raise UserError(
                f"Telling unknown photos from others needs examples of {some(self._bare)}."
            )
        return Novelty(self._plain)

    @functools.cached_property
    def _plain(self) -> Examples:
        """The examples as the whole backbone sees them, whatever the head."""
        tokens = self.examples.tokens
        if not len(tokens) or (whole := unadapted(self.network, tokens)) is tokens:
            return self.examples
        return dataclasses.replace(self.examples, tokens=whole)


def _around_errors(
    function: Callable[[list[Any]], Iterable[Answer]], items: Sequence[Any]
) -> Iterator[Answer | UnreadableImage]:
    """Apply `function` to the readable items, and keep the errors in their places."""
    good = [item for item in items if not isinstance(item, UnreadableImage)]
    results = iter(function(good) if good else ())
    return (item if isinstance(item, UnreadableImage) else next(results) for item in items)
