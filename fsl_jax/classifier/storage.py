"""A classifier as one safetensors file, which needs neither the hub, its run nor its photos."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from fsl_jax.classifier import sources
from fsl_jax.classifier.audit import Audit
from fsl_jax.classifier.auto import Auto, Linear
from fsl_jax.classifier.core import AUTO, Classifier
from fsl_jax.classifier.embedding import Embedder
from fsl_jax.classifier.examples import Examples
from fsl_jax.classifier.names import Names
from fsl_jax.config import loading
from fsl_jax.data.readers.levels import WHOLE
from fsl_jax.errors import UserError, naming, some
from fsl_jax.model.network import Network
from fsl_jax.types import with_empty_parts

FORMAT = 2
TORCH_SUFFIXES = (".pth", ".pt", ".tar")
KEY = "fsl_jax.classifier"  # in the file's metadata
BEFORE: dict[str, Any] = {  # what format 1 does not state
    "ranges": WHOLE,
    "auto": False,
    "closely": False,
    "declared": (),
    "named": (),
    "channels": (0, 0),
    "seen": (),
}


def open_classifier(
    source: str | Path | None, head: str | None, options: Mapping[str, Any], dataset: str = ""
) -> Classifier:
    """A saved classifier; or one with no examples yet, from anything `open_network` takes.

    The head is `auto` unless a run, a file, `head` or an option under `head` gives another.
    """
    options = dict(options)
    given = options.pop("head.name", None)
    head, has_own = head or given, any(name.startswith("head.") for name in options)
    if head == AUTO and has_own:
        raise UserError(f"The head {AUTO} chooses its own options. Name another, such as ridge.")
    if head:
        options["head.name"] = sources.DEFAULT_HEAD if head == AUTO else head
    source = os.fspath(source or sources.default_model(options.get("head.name")))
    path = Path(source).expanduser()
    if (is_torch := _is_checkpoint(path)) or not path.is_file():
        saver = options.pop("backbone.saved_by", "") if is_torch else ""
        network = sources.open_network(source, dataset, saver).changed(options)
        is_auto = head == AUTO or not (head or has_own or sources.is_run(source))
        return Classifier(Embedder(network, closely=is_auto), is_auto)
    saved = load(source)
    if not options:
        return saved
    network = saved.network.changed(options)
    blocks = {each.model.encoder.blocks for each in (network, saved.network)}
    if network.settings.features != saved.network.settings.features or len(blocks) > 1:
        raise UserError(
            f"The examples in {source} were embedded as other features than these options need. "
            "Make a new classifier from the photos."
        )
    is_auto = head == AUTO or (saved.is_auto and not (head or has_own))
    return saved.changed(embedder=Embedder(network, saved.embedder.closely), is_auto=is_auto)


def save(classifier: Classifier, path: str | Path) -> None:
    path, examples, names = check_target(path), classifier.examples, classifier.names
    tree = {
        "weights": classifier.network.weights,
        "tokens": examples.tokens,
        "patches": examples.patches,
        "names": np.array(list(names.vectors.values()), np.float32),
        "audit": classifier.audit._asdict(),
        "linear": classifier.judge.linear._asdict() if isinstance(classifier.judge, Auto) else {},
    }
    about = {
        "format": FORMAT,
        "config": classifier.network.config.to_dict(),
        "examples": [examples.labels, examples.digests, examples.names],
        "ranges": examples.ranges,
        "auto": classifier.is_auto,
        "closely": classifier.embedder.closely,
        "declared": classifier.declared,
        "named": list(names.vectors),
        "channels": names.channels,
        "seen": sorted(classifier.seen),
    }
    # safetensors writes an array's buffer as it lies, whatever its strides.
    tensors = {k: np.asarray(v, order="C") for k, v in flatten_dict(tree, sep="/").items()}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.numpy.save(tensors, {KEY: json.dumps(about)}))


def load(path: str | Path) -> Classifier:
    path = Path(path).expanduser()
    if (about := _about(path)) is None:
        raise UserError(f"{path} is not a saved classifier, or is damaged.")
    if about["format"] > FORMAT:
        raise UserError(f"{path} has format {about['format']}. Upgrade fsl_jax to read it.")
    about, tree = BEFORE | about, unflatten_dict(safetensors.numpy.load_file(path), sep="/")
    config = loading.from_stored(about["config"], about["format"])
    network = Network(config, with_empty_parts(tree.get("weights", {})))
    patches = tree.get("patches", np.empty((len(tree["tokens"]), 0, 0), np.int8))
    vectors = dict(zip(about["named"], tree.get("names", ()), strict=True))
    audit = Audit(*(tree["audit"][name] for name in Audit._fields))
    return Classifier(
        Embedder(network, about["closely"]),
        about["auto"],
        Examples(tree["tokens"], patches, *about["examples"], about["ranges"]),  # type: ignore[call-arg]
        tuple(about["declared"]),
        Names(vectors, tuple(about["channels"])),
        frozenset(about["seen"]),
        (Linear(**tree["linear"]) if "linear" in tree else None, audit),
    )


@contextlib.contextmanager
def updating(path: Path) -> Iterator[None]:
    """One process at a time opens, changes and saves a classifier, so that no change is lost."""
    with filelock.FileLock(path.resolve().with_name(f".{path.resolve().name}.lock")):
        yield


def check_keeps(path: Path, classifier: Classifier, folders: Sequence[Path]) -> None:
    """Refuse to save over a classifier if that loses examples of it. Their photos may be gone.

    Those that have been taken out of `folders` are meant to go, unless they were a whole class.
    """
    if not (path.is_file() and (about := _about(path))):
        return
    examples = classifier.examples
    advice = f"To add to it, give --model={path} too. To replace it, delete it first."
    if about.get("seen") and not classifier.seen:
        raise UserError(f"{path} holds a fine-tuned network, which would be lost. {advice}")
    for label, digest, name in zip(*about["examples"], strict=True):
        # A photo that has been moved to another class's folder is meant to change.
        if (new := examples.label_of.get(digest, label)) != label and Path(name).is_file():
            raise UserError(f"{path} has {name} as {label}, which would become {new}. {advice}")
    kept = {*examples.digests, *examples.names}
    lost = {
        label
        for label, digest, name in zip(*about["examples"], strict=True)
        if kept.isdisjoint((digest, name))
        and not (
            label in examples.classes
            and any(Path(name).is_relative_to(folder.absolute()) for folder in folders)
        )
    }
    if lost:
        raise UserError(
            f"{path} holds other examples, of {some(sorted(lost))}, which would be lost. {advice}"
        )


def _is_checkpoint(path: Path) -> bool:
    return path.is_file() and path.suffix in TORCH_SUFFIXES and _about(path) is None


def _about(path: Path) -> dict[str, Any] | None:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return json.loads((file.metadata() or {})[KEY])
    except safetensors.SafetensorError, KeyError, ValueError:
        return None


def check_target(path: str | Path, start: bytes | None = None) -> Path:
    """Refuse to replace anything but an earlier output: one with this `start`, or a classifier."""
    path = Path(path).expanduser()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    elif not (path.is_file() and _is_earlier_output(path, start)):
        raise UserError(f"{path} exists and is not such an output. Give another file name.")
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"{path.parent.resolve()} cannot be written to. Choose another folder.")
    return path


def _is_earlier_output(path: Path, start: bytes | None) -> bool:
    with path.open("rb") as file:
        head = file.read(4096)
    return not head or (start in head if start else _about(path) is not None)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with naming(path):
            yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
