"""What the examples say when each is left out: accuracy, calibration, and doubtful labels."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from fsl_jax.classifier import scoring
from fsl_jax.classifier.examples import Examples
from fsl_jax.heads import Head
from fsl_jax.heads.ridge import Ridge
from fsl_jax.runtime.console import progress
from fsl_jax.types import Bound

MOST_FOLDS = 20
MOST_CALIBRATING = 2000  # examples; more do not move one number
MOST_LOGITS = 2**21  # of those examples together
DOUBTFUL = 0.05  # an example that gives its own label less than this may be mislabelled
REFERENCE = Bound(Ridge(), {})  # stands in where a head cannot calibrate itself


class Audit(NamedTuple):
    """What leaving out each of the M examples showed. The first three arrays are [M]."""

    guess: np.ndarray  # its class when left out; -1 for a class's only example
    own_probability: np.ndarray  # of its given label when left out; 1 for an only example
    similarity: np.ndarray  # to its nearest other example
    sharpness: np.ndarray  # [1]; multiplies `usual_scale`


def usual_scale(head: Head, shots: float) -> float:
    """What turns a head's logits into probabilities, before any example has been left out."""
    return head.measured_scale(shots) or 1.0


def borrowed_scale(
    head: Head, reference: scoring.Scorer, query: np.ndarray, logits: np.ndarray
) -> np.ndarray:
    """[Q, 1], for one example per class, where none can be left out to fit a temperature.

    It spreads each query's logits as widely as those of the `reference`, whose scale is known.
    A calibrated head needs none of that, and a transductive one is surer with reason.
    """
    if head.calibrated or head.transductive:
        return np.ones((len(query), 1))
    known = usual_scale(reference.head.module, 1) * reference(query)[0]
    return known.std(1, keepdims=True) / np.maximum(logits.std(1, keepdims=True), 1e-12)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(float) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def audit(head: Bound, table: Array, examples: Examples, plain: Examples) -> Audit:
    """`table` holds the examples' tokens. Those of `plain` are the whole backbone's."""
    count = len(examples.labels)
    guess, own_probability, sharpness = np.full(count, -1), np.ones(count), 1.0
    if count > len(examples.classes):
        # A transductive head cannot judge one photo alone. Its own probabilities stay as they are.
        judge = REFERENCE if head.module.transductive else head
        if judge is not head and plain is not examples:
            table, examples = jax.device_put(plain.tokens), plain
        every = -(-count // min(MOST_CALIBRATING, MOST_LOGITS // len(examples.classes)))
        sample = list(_leave_out(judge, table, examples, every))
        rows, logits = map(np.concatenate, zip(*sample, strict=True))
        known = judge.module.measured_scale(1) is not None
        fitted = _fit_sharpness(logits, examples.indices[rows], known)
        for rows, logits in sample if every == 1 else _leave_out(judge, table, examples):
            guess[rows], own = logits.argmax(1), (np.arange(len(rows)), examples.indices[rows])
            own_probability[rows] = np.exp(log_softmax(fitted * logits)[own])
        sharpness = fitted if judge is head else 1.0
    return Audit(guess, own_probability, _nearest_other(plain.vectors), np.array([sharpness]))


def _leave_out(
    head: Bound, table: Array, examples: Examples, every: int = 1
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """One in `every` of the rows that can be left out, and their logits, a few at a time.

    Every class gives one up at the same time. That keeps the classes level, and needs a fit per
    shot in place of one per example. A class of more than `MOST_FOLDS` gives up several.
    """
    members = examples.members
    folds = min(max(map(len, members)), MOST_FOLDS)
    out = [[rows[fold::folds][: len(rows) - 1] for rows in members] for fold in range(folds)]
    shots = min(len(rows) - len(gone) for rows, gone in zip(members, out[0], strict=True))
    scale = usual_scale(head.module, shots)
    with progress("leave one out", folds, "fold") as bar:
        for fold in out:
            rest = [np.setdiff1d(rows, gone) for rows, gone in zip(members, fold, strict=True)]
            rows = np.concatenate(fold)[::every]
            rounds = scoring.rounds(rest, table.shape[1], shots)[: scoring.ROUNDS_TO_SETTLE]
            for logits, _ in scoring.Scorer(head, table, rounds).chunks(examples.tokens[rows]):
                yield rows[: len(logits)], scale * logits
                rows = rows[len(logits) :]
            bar.update()


def _fit_sharpness(logits: np.ndarray, labels: np.ndarray, known: bool) -> float:
    """Temperature scaling (Guo et al., 2017), with a log-normal prior around 1.

    A few examples that are all right would ask for certainty. Where the usual scale is `known`,
    a narrow prior prevents that; elsewhere one imagined mistake does (Platt, 1999).
    """
    from scipy.optimize import minimize_scalar  # slow to import, and saved models skip this

    prior_width, mistakes = (0.4, 0) if known else (2.0, 1)

    def loss(log_sharpness: float) -> float:
        log_p = log_softmax(np.exp(log_sharpness) * logits)
        likelihood = log_p[np.arange(len(labels)), labels].sum() + mistakes * log_p.mean()
        return float((log_sharpness / prior_width) ** 2 / 2 - likelihood)

    return float(np.exp(minimize_scalar(loss, bounds=(-12, 12), method="bounded").x))


def _nearest_other(vectors: np.ndarray, block: int = 256) -> np.ndarray:
    nearest = []
    for start in range(0, len(vectors), block):
        similarity = vectors[start : start + block] @ vectors.T
        np.fill_diagonal(similarity[:, start:], -1)
        nearest.append(similarity.max(1))
    return np.concatenate(nearest)
