"""A network and its examples. The command line and `FewShotClassifier` are both thin around it."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from fsl_jax.classifier import audit, scoring
from fsl_jax.classifier.audit import Audit
from fsl_jax.classifier.examples import (
    NO_EXAMPLES,
    Examples,
    Label,
    around_errors,
    batched,
    embed,
    read,
    unadapted,
    unit_vectors,
)
from fsl_jax.data.readers.images import Source, UnreadableImage
from fsl_jax.errors import UserError
from fsl_jax.heads import CentredHead
from fsl_jax.model.network import Network
from fsl_jax.runtime.console import progress
from fsl_jax.transductive.self_training import ROUNDS
from fsl_jax.types import Bound

NEAREST = 3


class Answer(NamedTuple):
    probabilities: np.ndarray  # [N]
    nearest: np.ndarray  # the rows of the most similar examples, the nearest first
    similarities: np.ndarray  # to those
    extras: dict[str, np.ndarray]  # the attention, for heads that have it

    def top(self, count: int) -> np.ndarray:
        return np.argsort(-self.probabilities, kind="stable")[:count]


class Suspect(NamedTuple):
    """An example that looks mislabelled."""

    image: str
    label: Any
    looks_like: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Classifier:
    network: Network
    examples: Examples = NO_EXAMPLES
    stored_audit: Audit | None = None

    def plus(self, sources: Sequence[Source], labels: Sequence[Label]) -> "Classifier":
        examples = self.examples.plus(self.network, sources, labels)
        grown = len(examples.labels) > len(self.examples.labels)
        return Classifier(self.network, examples) if grown else self

    @functools.cached_property
    def audit(self) -> Audit:
        return self.stored_audit or audit.audit(self._head, self._table, self.examples, self._plain)

    @property
    def leave_one_out_accuracy(self) -> float:
        """From 0 to 1; NaN if every class has a single example."""
        tested = self.audit.guess >= 0
        hits = (self.audit.guess == self.examples.indices)[tested]
        return float(hits.mean()) if len(hits) else np.nan

    @property
    def suspects(self) -> list[Suspect]:
        """The examples that look mislabelled, the most doubtful first."""
        e, (guess, probability, *_) = self.examples, self.audit
        return [
            Suspect(e.names[row], e.labels[row], e.classes[guess[row]])
            for row in np.argsort(probability, kind="stable")
            if probability[row] < audit.DOUBTFUL and guess[row] != e.indices[row]
        ]

    def least_similarity(self, unknown: float) -> float:
        """Below it a photo is unknown. `unknown` is the share of known photos that may be lost.

        With single examples only, it is how similar the classes typically are to each other.
        """
        if not 0 <= unknown < 1:
            raise UserError(f"unknown is a share from 0 to below 1, such as 0.05, not {unknown}.")
        if not unknown:
            return -np.inf
        if (tested := self.audit.guess >= 0).any():
            return float(np.quantile(self.audit.similarity[tested], unknown, method="weibull"))
        return float(np.median(self.audit.similarity))

    def classify(
        self, sources: Sequence[Source], transductive: bool = False
    ) -> Iterator[Answer | UnreadableImage]:
        """An answer or an error for each photo, in order. Only transduction holds them all."""
        self_training = transductive and not self._head.module.transductive
        size = self._scorer.queries_per_call
        ways = len(self.examples.classes)
        if self._head.module.transductive and len(sources) < ways:
            raise UserError(
                f"{self.network.settings.head.name} shares the photos evenly among {ways:,} "
                f"classes, and has only {len(sources):,}. Give it more at once, or choose another "
                "head."
            )
        if transductive or self._head.module.transductive:
            size = len(sources)
            scoring.check_transduction(self._table, ways, size, self_training)
        with progress("classify", len(sources), "photo") as bar:

            def counted() -> Iterator[np.ndarray | UnreadableImage]:
                images = read(self.network, sources, self.examples.levels)
                for tokens in embed(self.network, images):
                    bar.update()
                    yield tokens

            for batch in batched(counted(), size):
                yield from around_errors(lambda x: self.answers(np.stack(x), self_training), batch)

    def answers(self, query: np.ndarray, self_training: bool = False) -> list[Answer]:
        """An answer for each query, from its tokens [Q, P, C]."""
        logits, extras = self._scorer(query, self_training)
        query = unadapted(self.network, query)
        _, ways, shots = self._scorer.rows.shape
        shots += self_training * ROUNDS[-1] * len(query) / ways
        scale = self.audit.sharpness * audit.usual_scale(self._head.module, shots)
        if len(self.examples.labels) == ways:
            scale = scale * audit.borrowed_scale(self._head.module, self._reference, query, logits)
        probabilities = np.exp(audit.log_softmax(scale * logits))
        answers = []
        for i, vector in enumerate(unit_vectors(query)):
            similarity = self._plain.vectors @ vector
            nearest = np.argsort(-similarity)[:NEAREST].copy()
            own = {name: values[i] for name, values in extras.items()}
            answers.append(Answer(probabilities[i], nearest, similarity[nearest], own))
        return answers

    @functools.cached_property
    def _table(self) -> Array:
        return jax.device_put(self.examples.tokens)

    @functools.cached_property
    def _scorer(self) -> scoring.Scorer:
        rounds = scoring.rounds(self.examples.members, self.examples.tokens.shape[1])
        return scoring.Scorer(self._head, self._table, rounds)

    @functools.cached_property
    def _reference(self) -> scoring.Scorer:
        table = self._table if self._plain is self.examples else jax.device_put(self._plain.tokens)
        return scoring.Scorer(audit.REFERENCE, table, self._scorer.rows)

    @functools.cached_property
    def _plain(self) -> Examples:
        """The examples as the whole backbone sees them, whatever the head."""
        tokens = unadapted(self.network, self.examples.tokens)
        same = tokens is self.examples.tokens
        return self.examples if same else dataclasses.replace(self.examples, tokens=tokens)

    @functools.cached_property
    def _head(self) -> Bound:
        head, variables = self.network.head
        if isinstance(head, CentredHead):  # the examples stand in for the training classes
            means = [self.examples.tokens[rows].mean((0, 1)) for rows in self.examples.members]
            variables = variables | {"training": {"mean": np.mean(means, 0)}}
        return Bound(head, jax.device_put(variables))
