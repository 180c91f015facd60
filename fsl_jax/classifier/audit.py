"""What the examples say when each is left out: accuracy, calibration, and doubtful labels."""

from typing import NamedTuple

import numpy as np
from jax import Array

from fsl_jax.classifier import scoring
from fsl_jax.classifier.examples import Examples
from fsl_jax.console import progress
from fsl_jax.heads import Head
from fsl_jax.heads.protonet import ProtoNet
from fsl_jax.heads.ridge import Ridge
from fsl_jax.inference import Bound

MOST_FOLDS = 20
MOST_CALIBRATING = 2000  # examples; more do not move one number
DOUBTFUL = 0.05  # an example that gives its own label less than this may be mislabelled


class Audit(NamedTuple):
    """Each array is [M], an entry per example."""

    guess: np.ndarray  # its class when left out; -1 for a class's only example
    own_probability: np.ndarray  # of its given label when left out; 1 for an only example
    similarity: np.ndarray  # to its nearest other example
    sharpness: np.ndarray  # [1]; multiplies `usual_scale`


def usual_scale(head: Head, shots: float) -> float:
    """What turns a head's logits into probabilities, before any example has been left out.

    Ridge regression shrinks its outputs more, the fewer the shots. The law is fitted to DINOv2 on
    the validation classes of CIFAR-FS, where it hardly depends on the number of classes.
    """
    return 36 * min(shots, 30) ** -0.35 / head.scale if type(head) is Ridge else 1.0


def borrowed_scale(head: Bound, table: Array, query: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """[Q, 1], for one example per class, where none can be left out to fit a temperature.

    It spreads each query's logits as widely as those of ridge regression, whose scale is known.
    ProtoNet's own scale is as good, and the transductive heads are surer than ridge with reason.
    """
    if type(head.module) in (Ridge, ProtoNet) or head.module.transductive:
        return np.ones((len(query), 1))
    rows = np.arange(len(table), dtype=np.int32).reshape(1, -1, 1)
    ridge = usual_scale(Ridge(), 1) * scoring.score(Bound(Ridge(), {}), table, rows, query)[0]
    return ridge.std(1, keepdims=True) / np.maximum(logits.std(1, keepdims=True), 1e-12)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(float) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def audit(head: Bound, table: Array, examples: Examples) -> Audit:
    count = len(examples.labels)
    guess, own_probability, sharpness = np.full(count, -1), np.ones(count), 1.0
    if count > len(examples.classes):
        # A transductive head cannot judge one photo alone. Its own probabilities stay as they are.
        judge = Bound(Ridge(), {}) if head.module.transductive else head
        rows, logits = _leave_out(judge, table, examples)
        labels = examples.indices[rows]
        fitted = _fit_sharpness(logits, labels, known=type(judge.module) is Ridge)
        guess[rows] = logits.argmax(1)
        own_probability[rows] = np.exp(log_softmax(fitted * logits)[np.arange(len(rows)), labels])
        sharpness = fitted if judge is head else 1.0
    return Audit(guess, own_probability, _nearest_other(examples.vectors), np.array([sharpness]))


def _leave_out(head: Bound, table: Array, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """The rows that can be left out, and their logits.

    Every class gives one up at the same time. That keeps the classes level, and needs a fit per
    shot in place of one per example. A class of more than `MOST_FOLDS` gives up several.
    """
    members = examples.members
    folds = min(max(map(len, members)), MOST_FOLDS)
    out = [[rows[fold::folds][: len(rows) - 1] for rows in members] for fold in range(folds)]
    shots = min(len(rows) - len(gone) for rows, gone in zip(members, out[0], strict=True))
    logits = []
    with progress("leave one out", folds, "fold") as bar:
        for fold in out:
            rest = [np.setdiff1d(rows, gone) for rows, gone in zip(members, fold, strict=True)]
            query = examples.tokens[np.concatenate(fold)]
            logits.append(scoring.score(head, table, scoring.rounds(rest, shots), query)[0])
            bar.update()
    rows = np.concatenate([gone for fold in out for gone in fold])
    return rows, usual_scale(head.module, shots) * np.concatenate(logits)


def _fit_sharpness(logits: np.ndarray, labels: np.ndarray, known: bool) -> float:
    """Temperature scaling (Guo et al., 2017), with a log-normal prior around 1.

    A few examples that are all right would ask for certainty. Where the usual scale is `known`,
    a narrow prior prevents that; elsewhere one imagined mistake does (Platt, 1999).
    """
    from scipy.optimize import minimize_scalar  # slow to import, and saved models skip this

    every = -(-len(labels) // MOST_CALIBRATING)
    logits, labels = logits[::every], labels[::every]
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
