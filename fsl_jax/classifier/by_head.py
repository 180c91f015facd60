"""Calibrated logits from any of the few-shot heads."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax import Array

from fsl_jax.classifier import calibration, rounds, transduction
from fsl_jax.classifier.audit import Audit
from fsl_jax.classifier.embedding import Photo, unadapted
from fsl_jax.classifier.examples import Examples
from fsl_jax.heads import CentredHead, Head
from fsl_jax.heads.ridge import Ridge
from fsl_jax.model.network import Network
from fsl_jax.runtime.console import progress
from fsl_jax.types import Bound

MOST_FOLDS = 20
REFERENCE = Bound(Ridge(), {})  # stands in where a head cannot calibrate itself


@dataclasses.dataclass(frozen=True, eq=False)
class ByHead:
    network: Network
    examples: Examples
    plain: Examples  # as the whole backbone sees them, whatever the head
    stored: Audit | None = None

    @property
    def photos_per_call(self) -> int:
        return self._scorer.queries_per_call

    def __call__(self, photos: Sequence[Photo]) -> rounds.Chunk:
        """Logits [Q, N], and the attention of heads that have it."""
        query, scorer = np.stack([photo.tokens for photo in photos]), self._scorer
        head, (_, ways, shots) = self._head.module, scorer.rows.shape

        def reference() -> np.ndarray:
            scale = _usual_scale(REFERENCE.module, shots)
            return scale * self._reference(unadapted(self.network, query))[0]

        if head.transductive:  # left alone, it would share the photos evenly among the classes
            shares = transduction.shares(calibration.softmax(reference())).astype(np.float32)
            told = Bound(head, {**self._head.variables, "queries": {"shares": shares}})
            scorer = rounds.Scorer(told, scorer.table, scorer.rows)
        logits, extras = scorer(query)
        scale = self.audit.sharpness * _usual_scale(head, shots)
        if len(self.examples.labels) == ways and not (head.calibrated or head.transductive):
            # No example can be left out, so spread the logits as widely as the reference's.
            own = np.maximum(logits.std(1, keepdims=True), 1e-12)
            scale = scale * reference().std(1, keepdims=True) / own
        return scale * logits, extras

    @functools.cached_property
    def audit(self) -> Audit:
        labels, ways = self.examples.indices, len(self.examples.classes)
        if self.stored or len(labels) == ways:
            return self.stored or Audit.of(labels)
        # A transductive head cannot judge one photo alone. Its own probabilities stay as they are.
        together = self._head.module.transductive
        judge = (self._reference, self.plain) if together else (self._scorer, self.examples)
        sample = list(_leave_out(*judge, every := calibration.stride(len(labels), ways)))
        rows, logits = map(np.concatenate, zip(*sample, strict=True))
        known = judge[0].head.module.measured_scale(1) is not None
        sharpness = calibration.fit_sharpness(logits, labels[rows], known)
        found = Audit.of(labels, sample if every == 1 else _leave_out(*judge), sharpness)
        return found._replace(sharpness=np.ones(1)) if together else found

    @functools.cached_property
    def _table(self) -> Array:
        return jax.device_put(self.examples.tokens)

    @functools.cached_property
    def _scorer(self) -> rounds.Scorer:
        rows = rounds.rounds(self.examples.members, self.examples.tokens.shape[1])
        return rounds.Scorer(self._head, self._table, rows)

    @functools.cached_property
    def _reference(self) -> rounds.Scorer:
        table = self._table if self.plain is self.examples else jax.device_put(self.plain.tokens)
        return rounds.Scorer(REFERENCE, table, self._scorer.rows)

    @functools.cached_property
    def _head(self) -> Bound:
        head, variables = self.network.head
        if isinstance(head, CentredHead):  # the examples stand in for the training classes
            means = [self.examples.tokens[rows].mean((0, 1)) for rows in self.examples.members]
            variables = variables | {"training": {"mean": np.mean(means, 0)}}
        return Bound(head, jax.device_put(variables))


def _usual_scale(head: Head, shots: float) -> float:
    """What turns a head's logits into probabilities, before any example has been left out."""
    return head.measured_scale(shots) or 1.0


def _leave_out(
    scorer: rounds.Scorer, examples: Examples, every: int = 1
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """One in `every` of the rows that can be left out, and their logits, a few at a time.

    Every class gives one up at the same time. That keeps the classes level, and needs a fit per
    shot in place of one per example. A class of more than `MOST_FOLDS` gives up several.
    """
    head, table, members = scorer.head, scorer.table, examples.members
    folds = min(max(map(len, members)), MOST_FOLDS)
    out = [[rows[fold::folds][: len(rows) - 1] for rows in members] for fold in range(folds)]
    shots = min(len(rows) - len(gone) for rows, gone in zip(members, out[0], strict=True))
    scale = _usual_scale(head.module, shots)
    with progress("leave one out", folds, "fold") as bar:
        for fold in out:
            rest = [np.setdiff1d(rows, gone) for rows, gone in zip(members, fold, strict=True)]
            rows = np.concatenate(fold)[::every]
            support = rounds.rounds(rest, table.shape[1], shots)[: rounds.ROUNDS_TO_SETTLE]
            for logits, _ in rounds.Scorer(head, table, support).chunks(examples.tokens[rows]):
                yield rows[: len(logits)], scale * logits
                rows = rows[len(logits) :]
            bar.update()
