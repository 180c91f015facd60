"""The work of `fsl-jax predict`: folders in; a table, a gallery and a summary out."""

import argparse
import collections
import contextlib
import sys
from pathlib import Path

from fsl_jax.backbones import pretrained
from fsl_jax.classifier import storage
from fsl_jax.classifier.core import Answer, Classifier
from fsl_jax.cli.predict import inputs, table
from fsl_jax.cli.predict.table import Prediction
from fsl_jax.data.readers.names import check_spelling, class_name
from fsl_jax.errors import UserError, some
from fsl_jax.runtime.console import say

MOST_PRINTED = 10  # up to so many photos, each answer is printed too
IDENTICAL = 1 - 1e-5  # the similarity of a picture to itself, but for rounding

Confusion = collections.Counter[tuple[str, str]]


def predict(arguments: argparse.Namespace) -> None:
    """Everything that can be checked is, before the first photo is embedded."""
    a, model = arguments, arguments.model or pretrained.DEFAULT
    if not a.support and not Path(model).expanduser().is_file():
        raise UserError(
            f"There is no saved classifier {Path(model).expanduser().resolve()}. " * bool(a.model)
            + "Give --support=DIR with a folder per class, or --model=SAVED_CLASSIFIER."
        )
    labels = a.overrides.pop("data.labels", "")
    support, notes = inputs.support(a.support, labels) if a.support else ({}, [])
    queries, more_notes = inputs.queries(a.query) if a.query else ([], [])
    _check_outputs(a)
    for note in (*notes, *more_notes):
        _tell(note)

    with storage.updating(a.save) if a.save else contextlib.nullcontext():
        classifier = _learn(storage.open_classifier(model, a.head, a.overrides), support, a)
        summary = _describe(classifier)
        for line in summary:
            _tell(line)
        for image, label, looks_like in classifier.suspects[:MOST_PRINTED]:
            _tell(f"  {image} is labelled {label}, and looks like {looks_like}")
        if a.save:
            storage.check_keeps(a.save, classifier.examples, a.support)
            storage.save(classifier, a.save)
            _tell(f"The classifier is in {a.save}")
    if queries:
        _classify(classifier, queries, a, summary)


def _learn(
    classifier: Classifier, support: dict[str, list[Path]], a: argparse.Namespace
) -> Classifier:
    if a.unknown and table.UNKNOWN in (*support, *classifier.examples.classes):
        raise UserError(f"A class is named {table.UNKNOWN}. Rename it, or leave --unknown off.")
    if not support:
        return classifier
    check_spelling(support, known=map(str, classifier.examples.classes))
    paths = [path for own in support.values() for path in own]
    grown = classifier.plus(paths, [name for name, own in support.items() for _ in own])
    if repeated := len(classifier.examples.labels) + len(paths) - len(grown.examples.labels):
        _tell(f"{repeated:,} of the examples repeat a picture of their class, and count once.")
    return grown


def _check_outputs(a: argparse.Namespace) -> None:
    outputs = [path.resolve() for path in (a.query and a.out, a.gallery, a.save) if path]
    if len(set(outputs)) < len(outputs):
        raise UserError("--out, --gallery and --save each need a file of their own.")
    if a.query:
        table.check_target(a.out)
    if a.gallery:
        from fsl_jax.cli.predict import gallery  # Matplotlib is slow to import

        storage.check_target(a.gallery, gallery.START)
    if a.save:
        storage.check_target(a.save)


def _describe(classifier: Classifier) -> list[str]:
    examples, settings = classifier.examples, classifier.network.settings
    counts = sorted({len(rows) for rows in examples.members})
    each = f"{counts[0]:,}" + (f" to {counts[-1]:,}" if len(counts) > 1 else "")
    lines = [
        f"{len(examples.classes):,} classes ({some(examples.classes, 5)}) with {each} "
        f"example{'s' * (counts[-1] > 1)} each; {settings.head.name} on {settings.backbone.name}."
    ]
    if not (tested := int((classifier.audit.guess >= 0).sum())):
        return [*lines, "Add a second example per class to check accuracy and probabilities."]
    accuracy = 100 * classifier.leave_one_out_accuracy
    lines.append(f"Leave-one-out accuracy on {tested:,} examples: {accuracy:.1f}%.")
    if suspects := len(classifier.suspects):
        lines.append(f"{suspects:,} of them may be mislabelled.")
    return lines


def _classify(
    classifier: Classifier, paths: list[Path], a: argparse.Namespace, summary: list[str]
) -> None:
    names = [str(label) for label in classifier.examples.classes]
    least, top_k = classifier.least_similarity(a.unknown), min(a.top_k, len(names))
    truths = _truths(paths, a.query, {*names, *[table.UNKNOWN] * bool(a.unknown)})
    plain_ascii = all(str(text).isascii() for texts in (names, paths) for text in texts)
    if a.gallery:
        from fsl_jax.cli.predict import gallery
    entries: list[tuple[Prediction, Answer | None]] = []
    tally: collections.Counter[str] = collections.Counter()
    confusion: Confusion = collections.Counter()
    copies = 0
    with table.writer(a.out, top_k, bool(a.unknown), any(truths), plain_ascii) as write:
        answers = classifier.classify(paths, a.transductive)
        for path, truth, answer in zip(paths, truths, answers, strict=True):
            if isinstance(answer, Answer):
                ranked = [(names[n], float(answer.probabilities[n])) for n in answer.top(top_k)]
                prediction = Prediction(path, ranked, bool(answer.similarities[0] < least), truth)
                copies += bool(truth and answer.similarities[0] > IDENTICAL)
            else:
                prediction = Prediction(path, truth=truth, error=answer.reason)
            write(prediction)
            tally["unreadable" if prediction.error else "classified"] += 1
            tally["unknown"] += prediction.unknown
            if truth and not prediction.error:
                confusion[truth, prediction.label] += 1
            if prediction.error or len(paths) <= MOST_PRINTED:
                _tell(_in_words(prediction))
            if a.gallery and len(entries) < gallery.MOST_PHOTOS:
                entries.append((prediction, gallery.condensed(answer)))
        if not tally["classified"]:
            raise UserError(f"No photo in {a.query} could be read.")

    outcome = _outcome(tally, confusion)
    if copies:
        outcome.append(f"Copies of examples, which flatter that accuracy: {copies:,}.")
    for line in (*outcome, f"Predictions are in {a.out}"):
        _tell(line)
    if a.gallery:
        cut = [f"The first {len(entries):,} photos are shown."] * (len(entries) < len(paths))
        gallery.write(a.gallery, classifier, entries, confusion, [*summary, *outcome, *cut])
        _tell(f"The gallery is in {a.gallery}")


def _truths(paths: list[Path], query: Path, labels: set[str]) -> list[str]:
    """The name of each photo's top folder under `query`, where that is a label."""
    folders = (path.relative_to(query).parts[:-1] for path in paths)
    names = (class_name(parts[0]) if parts else "" for parts in folders)
    return [name if name in labels else "" for name in names]


def _in_words(prediction: Prediction) -> str:
    if prediction.error:
        return f"{prediction.path} {prediction.error}."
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


def _tell(line: str) -> None:
    """File names may hold what the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    say(line.encode(encoding, "backslashreplace").decode(encoding))
