"""What the name of a folder, a file or a class says."""

import collections
import re
import unicodedata
from collections.abc import Collection, Iterable

from fsl_jax.errors import UserError

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "base", "meta-train"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "meta-val"), "val"),
    **dict.fromkeys(("test", "testing", "novel", "meta-test"), "test"),
}
ALSO_NOUNS = ("train", "training", "base", "valid", "dev", "novel")  # alone, these can be classes
FILLER = r"datasets?|sets?|data|images?|imgs?|labels?|lists?|split|meta"
SPLIT_WORD = re.compile(
    rf"(?<![a-z])(training|train|validation|valid|val|dev|testing|test)(?=$|[^a-z]|{FILLER})"
)
YEAR, MONTH, DAY = r"(19|20)\d\d", r"(0[1-9]|1[0-2])", r"[0-3]\d"
DATE = re.compile(  # a whole date may have words after it
    rf"{YEAR}([-_. ]\d\d?)?|\d\d?[-_. ]{YEAR}|"
    rf"({YEAR}([-_. ]\d\d?){{2}}|{YEAR}{MONTH}{DAY}|(\d\d?[-_. ]){{2}}{YEAR})(\D.*)?",
    re.ASCII,
)
BATCH = re.compile(
    r"(.*[\W_])?(day|week|part|batch|loc|location|site|cam|camera|session|fold|shard|images?)"
    r"([\W_]?\d+|[\W_]?(?-i:[A-Z])|[\W_][a-z])",
    re.IGNORECASE,
)
CONTAINERS = ("images", "image", "imgs", "img", "photos", "data", "jpegimages")
HELD_OUT = ("eval", "evaluation", "holdout")  # beside a training split, whichever one it lacks
MEANT_AS_LABELS = re.compile(r"label|class|annot|truth|train", re.IGNORECASE)  # a file's name
UNSORTED = re.compile(r"un(sorted|labell?ed|classified)|to.?(sort|label)", re.IGNORECASE)
NUMBERED = re.compile(r"(class|label|c)?[-_ ]?(\d+)", re.IGNORECASE | re.ASCII)


def class_name(name: str) -> str:
    """Valid text, spelled the same on every system: macOS stores accents apart from letters."""
    valid = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", valid)


def loose(name: str) -> str:
    """A path as lists write it. Those from Windows or macOS ignore case, as their disks do."""
    return class_name(name).strip().replace("\\", "/").casefold()


def header_word(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def split_of(name: str) -> str | None:
    return SPLIT_NAMES.get(name.strip().lower().replace("_", "-"))


def split_in(name: str) -> tuple[str, str] | None:
    """The one split that a name mentions, and the rest of it: `seg_train` -> train, seg."""
    if split := split_of(name):
        return split, ""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if len(found := SPLIT_WORD.findall(words)) != 1:
        return None
    return SPLIT_NAMES[found[0]], re.sub(rf"{FILLER}|[\W_\d]", "", SPLIT_WORD.sub("", words))


def splits_among(names: Collection[str], flat: Collection[str]) -> dict[str, str]:
    """Which of some sibling folders are splits, and which splits. The `flat` ones hold images.

    `seg_train` beside `seg_test` is a split. `bullet_train` beside `test_tube` is a class.
    """
    named = {name: found for name in names if (found := split_in(name))}
    alike = collections.defaultdict(list)
    for name, (_, rest) in named.items():
        alike["" if len(named) == len(names) > 1 else rest].append(name)
    splits: dict[str, str] = {}
    for group in alike.values():
        if len(group) < len(names) and set(group) <= set(flat):
            group = [name for name in group if name.lower() not in ("base", "novel")]
        if len({named[name][0] for name in group}) > 1:
            splits |= {name: named[name][0] for name in group}
    for name in filter(split_of, names):
        only_one_with_classes = len(names) <= 2 and set(names) - set(flat) == {name}
        if name.strip().lower() not in ALSO_NOUNS or only_one_with_classes:
            splits[name] = named[name][0]
    if held := [name for name in names if name.lower() in HELD_OUT]:
        splits |= {name: "train" for name in names if split_of(name) == "train"}
        if "train" in splits.values():
            lacking = [split for split in ("test", "val") if split not in splits.values()]
            splits |= dict(zip(held, lacking, strict=False))
    return splits


def are_containers(classes: Collection[str]) -> bool:
    """Whether these folders only divide up the files: by day or batch, or from their masks."""
    tops = {name.partition("/")[0] for name in classes}
    by_batch = all(DATE.fullmatch(top) or BATCH.fullmatch(top) for top in tops)
    return by_batch or any(top.lower() in CONTAINERS for top in tops)


def check_spelling(classes: Iterable[str], known: Iterable[str] = ()) -> None:
    """Refuse `Cat` beside `cat`, and `red fox` beside `red_fox`. `A` and `a` are two letters."""
    spellings = {_plainly(name): name for name in known}
    for name in classes:
        if (other := spellings.setdefault(_plainly(name), name)) != name:
            raise UserError(f"There are both classes {other!r} and {name!r}. Use one spelling.")


def _plainly(name: str) -> str:
    visible = "".join(filter(str.isprintable, " ".join(name.split())))
    is_letter = len(visible.rpartition("/")[2]) == 1
    return visible if is_letter else re.sub(r"(?<=\w)[-_ ]+(?=\w)", " ", visible.casefold())
