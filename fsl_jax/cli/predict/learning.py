"""The course of `fsl-jax predict`, up to a classifier that has its examples."""

import argparse
import collections
import contextlib
import sys
from pathlib import Path

from fsl_jax.classifier import fine_tuning, storage, support
from fsl_jax.classifier.auto import Auto
from fsl_jax.classifier.core import Classifier
from fsl_jax.classifier.support import Labelled
from fsl_jax.cli.predict import classifying, inputs, sorting, table
from fsl_jax.cli.predict.classifying import MOST_PRINTED, tell
from fsl_jax.data.readers.names import check_spelling, class_name
from fsl_jax.errors import UserError, some


def predict(arguments: argparse.Namespace) -> None:
    arguments.out, output = table.target(arguments.out), sys.stdout
    piped = arguments.out == table.STANDARD_OUTPUT
    with contextlib.redirect_stdout(sys.stderr) if piped else contextlib.nullcontext():
        classifier, queries, summary = _learn(arguments)
        if queries:
            classifying.classify(classifier, queries, arguments, summary, output)


def _learn(a: argparse.Namespace) -> tuple[Classifier, dict[Path, str], list[str]]:
    """Everything that can be checked is, before the first photo is embedded."""
    saved = Path(a.model).expanduser() if a.model else None
    if not (a.support or a.classes or (saved and saved.is_file())):
        raise UserError(
            (f"There is no saved classifier {saved.resolve()}. " if saved else "")
            + "Give --support=DIR with a folder per class, --classes=A,B, or "
            "--model=SAVED_CLASSIFIER."
        )
    labels = a.overrides.pop("data.labels", "")
    read = [support.read(path, labels if path.is_dir() else "") for path in a.support]
    queries, notes = inputs.queries(a.query)
    _check_outputs(a)
    for note in (*(note for _, own in read for note in own), *notes):
        tell(note)

    with storage.updating(a.save) if a.save else contextlib.nullcontext():
        opened = storage.open_classifier(a.model, a.head, a.overrides)
        classifier = _taught(opened, [examples for examples, _ in read], a)
        summary = _describe(classifier, a.unknown)
        for line in summary:
            tell(line)
        for image, label, looks_like in classifier.suspects[:MOST_PRINTED]:
            tell(f"  {image} is labelled {label}, and looks like {looks_like}")
        if a.save:
            if not (saved and saved.resolve() == a.save.resolve()):
                storage.check_keeps(a.save, classifier, a.support)
            storage.save(classifier, a.save)
            tell(f"The classifier is in {a.save}")
    return classifier, queries, summary


def _taught(classifier: Classifier, batches: list[Labelled], a: argparse.Namespace) -> Classifier:
    if not (batches or a.classes or a.forget or a.fine_tune):
        return classifier
    labels = [label for examples in batches for _, label in examples]
    check_spelling(dict.fromkeys([*labels, *a.classes]), known=map(str, classifier.classes))
    if a.fine_tune:
        counts = collections.Counter([*classifier.examples.labels, *labels])
        fine_tuning.check(classifier.is_auto, list(counts.values()))
    classifying.check_unknown({*classifier.classes, *labels, *a.classes}, a.unknown)
    for examples in batches:
        before = set(classifier.classes)
        paths, names = zip(*examples, strict=True)
        classifier, changes = classifier.plus(paths, support.as_known(names, classifier.classes))
        if before and (new := sorted(set(classifier.classes) - before)):
            tell(f"New classes: {some(new)}.")
        if changes.repeated:
            tell(f"Examples that repeat a picture of their class count once: {changes.repeated:,}.")
        if changes.relabelled:
            tell(f"Examples that have a new label: {changes.relabelled:,}.")
        for note in changes.notes():
            tell(note)
    if a.classes:
        classifier, _ = classifier.plus([], [], a.classes)
    if a.forget:
        classifier = _forgetting(classifier, a.forget)
    classifier, notes = classifier.named()
    for note in notes:
        tell(note)
    if a.classes or not classifier.examples.labels:
        classifier.check_hope()
    if a.fine_tune:
        classifier, outcome = fine_tuning.fine_tuned(classifier, {})
        tell(outcome)
    return classifier


def _forgetting(classifier: Classifier, given: list[str]) -> Classifier:
    by_name = {str(label): label for label in classifier.classes}
    classes = [by_name[class_name(text)] for text in given if class_name(text) in by_name]
    paths = [Path(text).expanduser() for text in given if text and class_name(text) not in by_name]
    rest = classifier.minus(paths, classes)
    tell(f"Examples forgotten: {len(classifier.examples.labels) - len(rest.examples.labels):,}.")
    return rest


def _check_outputs(a: argparse.Namespace) -> None:
    outputs = [path.resolve() for path in (a.query and a.out, a.gallery, a.save) if path]
    if len(set(outputs)) < len(outputs):
        raise UserError("--out, --gallery and --save each need a file of their own.")
    if both := [path for path in a.support if path.resolve() in outputs]:
        raise UserError(f"{both[0]} holds examples, and would be replaced. Give another --out.")
    if a.query:
        table.check_target(a.out)
    if a.gallery:
        from fsl_jax.cli.predict import gallery  # Matplotlib is slow to import

        gallery.check_target(a.gallery)
    if a.sort_into:
        sorting.check_target(a.sort_into, a.support)
    if a.save:
        storage.check_target(a.save)


def _describe(classifier: Classifier, unknown: float) -> list[str]:
    examples, classes = classifier.examples, classifier.classes
    model = f"on {classifier.network.settings.backbone.name}"
    if not examples.labels:
        return [f"{len(classes):,} classes ({some(classes, 5)}) by their names alone, {model}."]
    if len(examples.labels) == len(classes) == 1:
        return [f"One class ({classes[0]}) with one example, {model}."]
    if len(classes) == 1:
        return [
            f"One class ({classes[0]}) with {len(examples.labels):,} examples, {model}.",
            f"A photo with an anomaly above {classifier.threshold(unknown):.2f} is unknown.",
        ]
    counts = sorted({len(rows) for rows in examples.members})
    each = f"{counts[0]:,}" + (f" to {counts[-1]:,}" if len(counts) > 1 else "")
    lines = [
        f"{len(examples.classes):,} class{'es' * (len(examples.classes) > 1)} "
        f"({some(examples.classes, 5)}) with {each} "
        f"example{'s' * (counts[-1] > 1)}{' each' * (len(examples.classes) > 1)}; "
        f"{classifier.head_name} {model}."
    ]
    if bare := sorted(set(classes) - set(examples.classes)):
        lines.append(f"Without examples: {some(bare)}.")
    if isinstance(judge := classifier.judge, Auto):
        used = {"the class names": judge.linear.trust, "rare patches": judge.linear.shares[-1]}
        if also := " and ".join(name for name, weight in used.items() if weight > 0.05):
            lines.append(f"It also goes by {also}.")
    if not (tested := int((classifier.audit.guess >= 0).sum())):
        advised = "Add a second example per class to check accuracy and probabilities."
        return lines + [advised] * (counts[-1] == 1)
    accuracy = 100 * classifier.leave_one_out_accuracy
    lines.append(f"Leave-one-out accuracy on {tested:,} examples: {accuracy:.1f}%.")
    if suspects := len(classifier.suspects):
        lines.append(f"{suspects:,} of them may be mislabelled.")
    return lines
