"""Which classes train, validate and test."""

import functools
import hashlib
import itertools
import json
from collections.abc import Collection
from pathlib import Path

from fsl_jax.data.readers.listing import UNSPLIT, Classes, Listing, pool
from fsl_jax.data.readers.names import NUMBERED
from fsl_jax.data.settings import DataSettings
from fsl_jax.data.table import SPLITS
from fsl_jax.errors import UserError, some

CIFAR = ("cifar_fs", "fc100")
STANDARD_IMAGES = {
    "cifar_fs": 60_000,
    "fc100": 60_000,
    "mini_imagenet": 60_000,
    "tiered_imagenet": 779_165,
    "cub": 11_788,
    "omniglot": 32_460,
}
EVALUATION_ALPHABETS = (
    *("Angelic", "Atemayar_Qelisayer", "Atlantean", "Aurek-Besh", "Avesta", "Ge_ez", "Glagolitic"),
    *("Gurmukhi", "Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Oriya", "Sylheti"),
    *("Old_Church_Slavonic_(Cyrillic)", "Syriac_(Serto)", "Tengwar", "Tibetan", "ULOG"),
)
SHARES = {"test": 0.2, "val": 0.16}  # as in miniImageNet
USUAL_WAYS = 5
RESPLIT = "set --config.data.resplit to pool all images and split them by class"
RENUMBER = "If the numbers start again in each split, set --config.data.numbered_by_split."


@functools.cache
def standard_classes(dataset: str) -> dict[str, str]:
    """Class -> split. Empty for a dataset that has no standard list."""
    path = Path(__file__).parent / "splits" / f"{dataset}.json"
    lists = json.loads(path.read_bytes()) if path.exists() else {}
    return {name: split for split, names in lists.items() for name in names}


def assign(listing: Listing, data: DataSettings, to_test: bool = False) -> None:
    """Leave `listing` with three splits that share no class: its own, the standard, or drawn.

    `to_test` leaves any splits that it has. Without a test split, all of its classes become one.
    """
    dataset, seed, resplit = data.name, data.split_seed, data.resplit
    brought = {split: classes for split, classes in listing.splits.items() if classes}
    if data.numbered_by_split and len(brought) > 1:
        brought = {s: {f"{s} {c}": own[c] for c in own} for s, own in brought.items()}
    if to_test:
        keep = "test" in brought and not resplit
        listing.splits = brought if keep else {"test": pool(brought.values())}
        return
    if _numbers_start_again(brought):
        counts = ", ".join(f"{len(classes):,} in {split}" for split, classes in brought.items())
        raise UserError(
            f"The splits share numbers, but not their count of classes ({counts}). {RENUMBER} "
            "Otherwise give the classes names."
        )
    standard, classes = standard_classes(dataset), pool(brought.values())
    if standard and standard.keys() <= classes.keys():
        # CIFAR-100 in any arrangement, or a split of each class's images, not of the classes.
        resplit |= dataset in CIFAR or all(len(part) == len(classes) for part in brought.values())
    if UNSPLIT in brought or resplit:
        if dataset == "omniglot":
            places = _by_alphabet(classes, seed, listing.notes)
        elif missing := sorted(standard.keys() - classes.keys()):
            raise UserError(
                f"The data lacks {len(missing)} of {dataset}'s {len(standard)} classes: "
                f"{some(missing, 5)}. It has {some(sorted(classes), 3) or 'none'}. "
                "For classes of your own, choose the dataset `folder`."
            )
        elif not (places := standard):
            places = _draw(classes, SHARES, seed, "classes", USUAL_WAYS)
            listing.notes.append(f"The classes were split at random, by data.split_seed={seed}.")
        brought = _arrange(classes, places)
    else:
        _check_disjoint(brought)
        if brought.keys() == {"train", "test"} and dataset not in STANDARD_IMAGES:
            places = _draw(brought["train"], {"val": 0.2}, seed, "training classes", USUAL_WAYS)
            brought = _arrange(classes, dict.fromkeys(brought["test"], "test") | places)
            listing.notes.append("There is no val split, so some training classes serve as one.")
        if missing := [split for split in SPLITS if split not in brought]:
            raise UserError(
                f"The data has no classes for the {' or '.join(missing)} split. "
                f"Add them, or {RESPLIT}."
            )
    listing.splits = {split: brought[split] for split in SPLITS}
    listing.notes += (departures := _departures(listing.splits, dataset))
    listing.flawed = bool(departures)


def _numbers_start_again(splits: dict[str, Classes]) -> bool:
    """As with 0 to 63 in one split and 0 to 19 in another. Pooled, unlike classes would merge."""
    found = [list(map(NUMBERED.fullmatch, classes)) for classes in splits.values()]
    if len(found) < 2 or not all(map(all, found)):
        return False
    most, *others = sorted((sorted(int(n[2]) for n in own if n) for own in found), key=len)[::-1]
    return any(own == most[: len(own)] and len(own) <= 0.8 * len(most) for own in others)


def _arrange(classes: Classes, places: dict[str, str]) -> dict[str, Classes]:
    return {s: {c: classes[c] for c in classes if places.get(c) == s} for s in SPLITS}


def _draw(
    names: Collection[str], shares: dict[str, float], seed: int, what: str, wanted: int = 1
) -> dict[str, str]:
    """Name -> split, with `wanted` in each if there are enough. What the shares leave trains."""
    if not (even := len(names) // (len(shares) + 1)):
        raise UserError(
            f"There are too few {what} to split: {some(sorted(names)) or 'none'}. Training, "
            "validation and testing each need their own. To label photos by a few examples, "
            "with no training, use `fsl-jax predict`."
        )
    # A hash, because a generator's shuffle may change with NumPy's version.
    order = sorted(names, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())
    counts = {s: max(round(share * len(names)), min(wanted, even)) for s, share in shares.items()}
    places = [split for split, count in counts.items() for _ in range(count)]
    return dict(itertools.zip_longest(order, places, fillvalue="train"))


def _by_alphabet(classes: Classes, seed: int, notes: list[str]) -> dict[str, str]:
    if flat := [name for name in classes if "/" not in name]:
        raise UserError(
            f"Omniglot's classes lie in <alphabet>/<character>/, unlike {some(flat, 3)}. "
            "To split by class, choose the dataset `folder`."
        )
    alphabets = {name: name.split("/")[-2] for name in classes}
    test = {
        alphabet
        for name, alphabet in alphabets.items()
        if alphabet in EVALUATION_ALPHABETS or "images_evaluation" in str(classes[name][0])
    }
    others = set(alphabets.values()) - test
    places = _draw(others, {"val": SHARES["val"]} if test else SHARES, seed, "background alphabets")
    if not test:
        drawn = sorted(alphabet for alphabet in places if places[alphabet] == "test")
        notes.append(f"Omniglot's evaluation alphabets are missing. The test is {some(drawn)}.")
    return {name: places.get(alphabet, "test") for name, alphabet in alphabets.items()}


def _check_disjoint(splits: dict[str, Classes]) -> None:
    for first, second in itertools.combinations(splits, 2):
        if shared := sorted(splits[first].keys() & splits[second].keys()):
            numbers = f" {RENUMBER}" * all(map(NUMBERED.fullmatch, shared))
            raise UserError(
                f"The {first} and {second} splits share classes: {some(shared)}. Few-shot tests "
                f"need unseen ones. If these are the same classes, {RESPLIT}.{numbers}"
            )


def _departures(splits: dict[str, Classes], dataset: str) -> list[str]:
    """How this copy differs from the benchmark that it is named as."""
    standard, found = standard_classes(dataset), []
    sizes = [len(splits[split]) for split in SPLITS]
    expected = [list(standard.values()).count(split) for split in SPLITS]
    moved = [c for split in SPLITS for c in splits[split] if standard.get(c, split) != split]
    if standard and sizes != expected:
        found.append("{}/{}/{} classes, not {}/{}/{}".format(*sizes, *expected))
    if moved:
        found.append(f"classes in other splits ({some(moved, 3)})")
    count = sum(len(images) for classes in splits.values() for images in classes.values())
    if count != STANDARD_IMAGES.get(dataset, count):
        found.append(f"{count:,} images, not {STANDARD_IMAGES[dataset]:,}")
    differences = f"This is not the standard {dataset}: it has {'; '.join(found)}."
    return [f"{differences} Results do not compare with published ones."] if found else []
