"""A classifier and photos in; a table, sorted folders, a gallery and a summary out."""

import argparse
import collections
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from fsl_jax.classifier.advice import Shortlist
from fsl_jax.classifier.core import Answer, Classifier
from fsl_jax.classifier.support import UNKNOWN
from fsl_jax.cli.predict import table
from fsl_jax.cli.predict.sorting import Sorter
from fsl_jax.cli.predict.table import Prediction
from fsl_jax.errors import UserError, some
from fsl_jax.runtime.console import say

MOST_PRINTED = 10  # up to so many photos, each answer is printed too
USUAL_NEXT = 5
UNSORTED = "unsorted"  # the folder of unknown photos, which `--support` does not take for a class

Confusion = collections.Counter[tuple[str, str]]


def check_unknown(classes: Collection[Any], unknown: float) -> None:
    if (unknown or len(classes) == 1) and UNKNOWN in classes:
        raise UserError(f"A class is named {UNKNOWN}. Rename it, or leave --unknown off.")


def classify(
    classifier: Classifier,
    queries: dict[Path, str],
    a: argparse.Namespace,
    summary: list[str],
    output: TextIO,
) -> None:
    """`queries` gives each photo's folder, and `output` is where `--out=-` leads."""
    check_unknown(classifier.classes, a.unknown)
    refusing = classifier.threshold(a.unknown) < np.inf
    labels = [*map(str, classifier.classes), *[UNKNOWN] * refusing]
    tally: collections.Counter[str] = collections.Counter()
    if sorter := a.sort_into and _sorter(classifier, a, refusing):
        queries = {path: top for path, top in queries.items() if not sorter.holds(path)}
        if not queries:
            raise UserError(f"All the photos are in class folders of {a.sort_into} already.")
    known = set(labels)
    truths = {path: top if top in known else "" for path, top in queries.items()}
    plain_ascii = all(str(text).isascii() for texts in (labels, truths) for text in texts)
    top_k = min(a.top_k, len(classifier.classes))
    columns = table.columns(top_k, refusing, any(truths.values()))
    if a.gallery:
        from fsl_jax.cli.predict import gallery
    entries: list[Any] = []
    sorting, confusion, copies = [], Confusion(), 0
    shortlist = Shortlist(USUAL_NEXT * (len(truths) > MOST_PRINTED) if a.next is None else a.next)
    with table.writer(a.out, columns, plain_ascii, output) as write:
        for place, (prediction, answer) in enumerate(_predictions(classifier, truths, a, top_k)):
            write(prediction)
            tally["classified" if answer else "unreadable"] += 1
            tally["unknown"] += prediction.unknown
            if answer:
                shortlist.add(place, answer)
                sorting += [(prediction.path, prediction.label)] * bool(sorter)
            if answer and prediction.truth:
                confusion[prediction.truth, prediction.label] += 1
                copies += answer.is_example
            if not answer or (len(truths) <= MOST_PRINTED and a.out != table.STANDARD_OUTPUT):
                tell(_in_words(prediction))
            if a.gallery and len(entries) < gallery.MOST_PHOTOS:
                entries.append(gallery.entry(prediction, answer))
        if not tally["classified"]:
            raise UserError(f"No photo in {some(a.query, 3)} could be read.")

    outcome = _outcome(tally, confusion)
    if copies:
        outcome.append(f"Copies of examples, which flatter that accuracy: {copies:,}.")
    paths, worth = list(truths), shortlist.chosen()
    advice = ["Most worth labelling next:", *(f"  {paths[place]}" for place in worth)] * bool(worth)
    written = [f"Predictions are in {a.out}"] * (a.out != table.STANDARD_OUTPUT)
    for line in (*outcome, *advice, *written):
        tell(line)
    if sorter:
        _sort(sorter, sorting, a)
    if a.gallery:
        cut = [f"The first {len(entries):,} photos are shown."] * (len(entries) < len(paths))
        lines, threshold = [*summary, *outcome, *cut], classifier.threshold(a.unknown)
        gallery.write(a.gallery, classifier, entries, confusion, lines, worth, threshold)
        tell(f"The gallery is in {a.gallery}")


def _sorter(classifier: Classifier, a: argparse.Namespace, refusing: bool) -> Sorter:
    names = {str(label): str(label) for label in classifier.classes}
    sorter = Sorter(a.sort_into, names | ({UNKNOWN: UNSORTED} if refusing else {}), a.link)
    if example := next(filter(sorter.holds, map(Path, classifier.examples.names)), None):
        raise UserError(
            f"Guesses that are sorted into {a.sort_into} would pass for examples, beside "
            f"{example}. Choose another folder."
        )
    return sorter


def _sort(sorter: Sorter, labelled: list[tuple[Path, str]], a: argparse.Namespace) -> None:
    earlier = [(there, label) for path, label in labelled if (there := sorter.sort(path, label))]
    verb, kept = "linked" if a.link else "copied", f"; {len(earlier):,} were there already"
    tell(
        f"Photos {verb} into {a.sort_into}: {len(labelled) - len(earlier):,}{kept * bool(earlier)}."
    )
    if others := [
        f"{x} ({label})" for x, label in earlier if sorter.folders[label] not in x.parents
    ]:
        tell(f"These stay where they are, and now get another label: {some(others)}.")


def _predictions(
    classifier: Classifier, truths: dict[Path, str], a: argparse.Namespace, top_k: int
) -> Iterator[tuple[Prediction, Answer | None]]:
    names, threshold = list(map(str, classifier.classes)), classifier.threshold(a.unknown)
    answers = classifier.classify(list(truths), a.transductive, refusing := threshold < np.inf)
    for (path, truth), answer in zip(truths.items(), answers, strict=True):
        if isinstance(answer, Answer):
            ranked = [(names[n], float(answer.probabilities[n])) for n in answer.top(top_k)]
            anomaly = answer.anomaly if refusing else None
            yield Prediction(path, ranked, answer.is_unknown(threshold), truth, "", anomaly), answer
        else:
            yield Prediction(path, truth=truth, error=answer.reason), None


def _in_words(prediction: Prediction) -> str:
    if prediction.error:
        return f"{prediction.path} {prediction.error}."
    if prediction.anomaly is not None and len(prediction.ranked) == prediction.ranked[0][1] == 1:
        return f"{prediction.path}: {prediction.label} (anomaly {prediction.anomaly:.2f})"
    ranked = ", ".join(f"{label} ({probability:.0%})" for label, probability in prediction.ranked)
    return f"{prediction.path}: {'unknown; closest are ' * prediction.unknown}{ranked}"


def _outcome(tally: collections.Counter[str], confusion: Confusion) -> list[str]:
    lines = [f"Photos {', '.join(f'{kind}: {n:,}' for kind, n in sorted(tally.items()) if n)}."]
    if total := confusion.total():
        mistakes = [(pair, n) for pair, n in confusion.most_common() if pair[0] != pair[1]]
        accuracy = 100 * (1 - sum(n for _, n in mistakes) / total)
        lines.append(f"Accuracy on the {total:,} in class folders: {accuracy:.1f}%.")
        if mistakes:
            worded = (f"{truth} as {label} ({n:,})" for (truth, label), n in mistakes)
            lines.append(f"Mistaken most: {some(worded, 5)}.")
    return lines


def tell(line: str) -> None:
    say(table.printable(line))
