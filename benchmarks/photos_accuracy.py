"""Accuracy and calibration of the photo classifier, over random draws of its examples.

    python benchmarks/photos_accuracy.py SET... [--parts shots names ...] [--model M]

A SET is a folder with examples/<class>/ and queries/<class>/, or `cifar_fs=DIR` for the first
images of CIFAR-FS's test classes, half of them as examples. Accuracy is balanced over the classes.
"""

import argparse
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scenes
from PIL import Image
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from tabulate import tabulate

from fsl_jax import runtime
from fsl_jax.classifier import advice, fine_tuning, storage, support
from fsl_jax.classifier.core import Answer, Classifier
from fsl_jax.classifier.embedding import Photo
from fsl_jax.classifier.examples import Example, Examples
from fsl_jax.config.recipes import recipe
from fsl_jax.data import datasets

BINS, ALL, CIFAR_PER_CLASS = 15, 10**6, 50
COUNTS = {"1": [1], "5": [5], "all": [ALL], "mixed": [1, ALL, ALL, 2, ALL, 5]}

Figures = Iterator[tuple[str, float]]


@dataclasses.dataclass
class Set:
    empty: Classifier  # with the names of all classes
    examples: list[Example]
    queries: list[Example]

    @property
    def classes(self) -> list[str]:
        return sorted({row.label for row in self.examples})

    def draw(self, counts: Sequence[int], seed: int) -> list[Example]:
        """The classes take the `counts` in turn."""
        rng, rows = np.random.default_rng(seed), []
        for n, label in enumerate(self.classes):
            own = [row for row in self.examples if row.label == label]
            rows += [own[i] for i in rng.permutation(len(own))[: counts[n % len(counts)]]]
        return rows

    def fit(self, rows: Sequence[Example]) -> Classifier:
        return self.empty.changed(examples=Examples.of(rows)).named()[0]


def load(name: str, model: str | None, head: str | None) -> Set:
    empty = storage.open_classifier(model, head, {})
    halves: list[list[Any]]
    if name.startswith("cifar_fs="):
        config = recipe("ridge", "cifar_fs,small").data
        config.path = name.partition("=")[2]
        split = datasets.load(config).splits["test"]
        rows = split.first_rows(CIFAR_PER_CLASS)
        pairs = [(split.images[row], split.classes[split.labels[row]]) for row in rows]
        halves = [pairs[::2], pairs[1::2]]
    else:
        halves = [support.read(Path(name, half))[0] for half in ("examples", "queries")]
    examples, queries = (
        [
            Example(label, str(source) if isinstance(source, Path) else "", photo)
            for (source, label), photo in zip(own, empty.embedder([x for x, _ in own]), strict=True)
        ]
        for own in halves
    )
    names = empty.changed(examples=Examples.of(examples)).named()[0].names
    return Set(empty.changed(names=names), examples, queries)


def answers(c: Classifier, rows: Sequence[Example], anomaly: bool = False) -> list[Answer]:
    return c.answers([row.photo for row in rows], anomaly)


def hits(c: Classifier, found: Sequence[Answer], rows: Sequence[Example]) -> np.ndarray:
    return np.array(
        [c.classes[x.top(1)[0]] == row.label for x, row in zip(found, rows, strict=True)]
    )


def accuracy(c: Classifier, rows: Sequence[Example]) -> float:
    guesses = [c.classes[answer.top(1)[0]] for answer in answers(c, rows)]
    return balanced_accuracy_score([row.label for row in rows], guesses)


def shots(s: Set, seeds: range) -> Figures:
    """The calibration error is that of all draws' answers together."""
    for name, counts in COUNTS.items():
        gaps, total = np.zeros(BINS), 0
        for seed in seeds[: 1 if name == "all" else None]:
            found = answers(c := s.fit(s.draw(counts, seed)), s.queries)
            guesses = [c.classes[answer.top(1)[0]] for answer in found]
            yield name, balanced_accuracy_score([row.label for row in s.queries], guesses)
            sure = np.array([answer.probabilities.max() for answer in found])
            bins = np.minimum(sure * BINS, BINS - 1).astype(int)
            gaps += np.bincount(bins, sure - hits(c, found, s.queries), BINS)
            total += len(found)
        yield f"{name}, calibration error", np.abs(gaps).sum() / total


def names(s: Set, seeds: range) -> Figures:
    yield "names alone", accuracy(s.empty.changed(declared=tuple(s.classes)), s.queries)
    for seed in seeds:
        others = np.roll(s.classes, 1 + seed % (len(s.classes) - 1)).tolist()
        for kind, new in {
            "no": [f"class_{n}" for n in range(len(others))],
            "wrong": others,
        }.items():
            renamed = dict(zip(s.classes, new, strict=True))
            for count in (1, 5):
                rows, queries = (
                    [row._replace(label=renamed[row.label]) for row in own]
                    for own in (s.draw([count], seed), s.queries)
                )
                yield f"{count}, {kind} names", accuracy(s.fit(rows), queries)


def rare_class(s: Set, seeds: range) -> Figures:
    for seed in seeds:
        *usual, rare = np.random.default_rng(seed).permutation(s.classes)[:11]
        rows, queries = ([x for x in own if x.label in usual] for own in (s.examples, s.queries))
        yield "ten classes", accuracy(s.fit(rows), queries)
        single = next(row for row in s.examples if row.label == rare)
        yield "ten classes, beside a single example", accuracy(s.fit([*rows, single]), queries)


def transduction(s: Set, seeds: range) -> Figures:
    for seed in seeds:
        rng = np.random.default_rng(seed)
        for count in (1, 5):
            c = s.fit(rows := s.draw([count], seed))
            used = {row.photo.digest for row in rows}
            pool = [row for row in (*s.queries, *s.examples) if row.photo.digest not in used]
            label = rng.choice(s.classes)
            own = [row for row in pool if row.label == label]
            rest = [pool[i] for i in rng.permutation(len(pool)) if pool[i].label != label]
            skewed = own + rest[: len(own) // 4]
            for kind, queries in {
                "even": s.queries,
                "80% of one": skewed,
                "one class": own,
            }.items():
                alone = answers(c, queries)
                yield f"{count}, {kind}", hits(c, alone, queries).mean()
                yield f"{count}, {kind}, together", hits(c, c.together(alone), queries).mean()


def _refused(c: Classifier, queries: Sequence[Example], name: str) -> Figures:
    scores = np.array([answer.anomaly for answer in answers(c, queries, True)])
    strange = np.array([row.label not in c.classes for row in queries])
    yield f"{name}, AUROC", roc_auc_score(strange, scores)
    yield f"{name}, strangers refused", (scores > c.threshold(0.05))[strange].mean()
    yield f"{name}, others refused", (scores > c.threshold(0.05))[~strange].mean()


def unknown(s: Set, seeds: range) -> Figures:
    for seed in seeds:
        chosen = np.random.default_rng(seed).permutation(s.classes)[:20]
        c = s.fit([row for row in s.draw([5], seed) if row.label in chosen[::2]])
        yield from _refused(c, [row for row in s.queries if row.label in chosen], "half known")


def one_class(s: Set, seeds: range) -> Figures:
    """Of the class `Good`, or else the first."""
    label = "Good" if "Good" in s.classes else s.classes[0]
    yield from _refused(s.fit([x for x in s.examples if x.label == label]), s.queries, label)


def labelling(s: Set, seeds: range) -> Figures:
    """From one example per class, 30 more of the other examples get their labels."""
    for seed in seeds:
        c, shortlist = s.fit(rows := s.draw([1], seed)), advice.Shortlist(30)
        used = {row.photo.digest for row in rows}
        pool = [row for row in s.examples if row.photo.digest not in used]
        for place, answer in enumerate(answers(c, pool)):
            shortlist.add(place, answer)
        at_random = np.random.default_rng(seed).permutation(len(pool))[:30].tolist()
        for name, chosen in {"none": [], "named": shortlist.chosen(), "random": at_random}.items():
            yield f"30 more, {name}", accuracy(s.fit(rows + [pool[i] for i in chosen]), s.queries)


def _anew(c: Classifier, rows: Sequence[Example], pictures: Sequence[Any]) -> list[Example]:
    photos: Iterator[Photo] = c.embedder(pictures)
    return [row._replace(photo=photo) for row, photo in zip(rows, photos, strict=True)]


def framing(s: Set, seeds: range) -> Figures:
    """Every sixteenth query, set into a larger picture or just enlarged."""
    c, rows = s.fit(s.draw([5], 0)), s.queries[::16]
    squeezing = c.changed(embedder=dataclasses.replace(c.embedder, closely=False))
    yield "as they are", hits(c, answers(c, rows), rows).mean()
    large = [(photo := Image.open(row.name)).resize(np.multiply(photo.size, 5)) for row in rows]
    forms = {"enlarged": large}
    for name, (width, height, side) in scenes.FORMS.items():
        grounds = [scenes.ground((width, height), seed) for seed in range(4)]
        forms[name] = [scenes.placed(x.name, grounds[i % 4], side, i) for i, x in enumerate(rows)]
    for name, pictures in forms.items():
        photos = _anew(c, rows, pictures)
        yield name, hits(c, answers(c, photos), rows).mean()
        squeezed = _anew(squeezing, rows, pictures)
        whole = [
            row._replace(photo=row.photo._replace(tokens=other.photo.tokens))
            for row, other in zip(photos, squeezed, strict=True)
        ]
        yield f"{name}, squeezed", hits(c, answers(c, whole), rows).mean()


def fixed_camera(s: Set, seeds: range) -> Figures:
    """Photos of six classes at a third of the side of one scene. Three classes are known."""
    chosen = np.random.default_rng(0).permutation(s.classes)[:6]
    scene = Image.open(next(x.name for x in s.examples if x.label not in chosen)).convert("RGB")
    rows, queries = (
        _anew(
            s.empty,
            own,
            [
                scenes.placed(x.name, scene.resize((448, 448)), 150, i)
                for i, x in enumerate(own, first)
            ],
        )
        for first, own in (
            (0, [row for row in s.examples if row.label in chosen[:3]]),
            (1000, [row for row in s.queries if row.label in chosen]),
        )
    )
    yield from _refused(c := s.fit(rows), queries, "fixed camera")
    blind = dataclasses.replace(c.examples, patches=c.examples.patches[:, :0])
    yield from _refused(c.changed(examples=blind), queries, "without patches")


def fine_tune(s: Set, seeds: range) -> Figures:
    yield "frozen", accuracy(c := s.fit(s.examples), s.queries)
    tuned, outcome = fine_tuning.fine_tuned(c, {})
    print(outcome)
    yield "--fine-tune", accuracy(tuned, _anew(tuned, s.queries, [row.name for row in s.queries]))


PARTS = {
    part.__name__: part
    for part in (
        *(shots, names, rare_class, transduction, unknown, one_class),
        *(labelling, framing, fixed_camera, fine_tune),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sets", nargs="+", metavar="SET")
    parser.add_argument("--parts", nargs="+", default=["shots"], choices=PARTS)
    parser.add_argument("--model")
    parser.add_argument("--head")
    parser.add_argument("--draws", type=int, default=8)
    a = parser.parse_args()
    runtime.reuse_freed_memory()

    found: dict[str, dict[str, list[float]]] = {}
    for name in a.sets:
        loaded = load(name, a.model, a.head)
        for part in a.parts:
            for figure, value in PARTS[part](loaded, range(a.draws)):
                found.setdefault(figure, {}).setdefault(name, []).append(100 * value)
    rows = [[k, *(np.mean(v.get(name, np.nan)) for name in a.sets)] for k, v in found.items()]
    print(tabulate(rows, ["Percent", *(Path(name).name for name in a.sets)], floatfmt=".1f"))


if __name__ == "__main__":
    main()
