"""What the classes' names say about a photo, for a network that has a text tower."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fsl_jax.backbones import pretrained, text
from fsl_jax.classifier.examples import unit
from fsl_jax.model.network import Network

PROMPT = "this is a photo of {}."
MEANINGLESS = re.compile(
    r"(class|label|category|group|type|id|[a-z])?[\W_]*[\d\W_]*", re.IGNORECASE
)


@dataclasses.dataclass(frozen=True, eq=False)
class Names:
    """Each name's vector, which belongs to the `channels` of a photo's vector."""

    vectors: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    channels: tuple[int, int] = (0, 0)

    def of(self, network: Network, classes: Sequence[Any]) -> Names:
        """The names of just these classes. The text tower is loaded only for new ones."""
        if not (source := text_source(network)):
            return Names()
        vectors = {name: self.vectors[name] for name in classes if name in self.vectors}
        if new := [name for name in classes if means_something(name) and name not in vectors]:
            sentences = [PROMPT.format(in_words(name)) for name in new]
            found = text.embed(source[0], sentences, network.model.encoder.dtype)
            vectors |= dict(zip(new, found, strict=True))
        return Names(vectors, source[1])

    def logits(self, vectors: np.ndarray, classes: Sequence[Any]) -> np.ndarray:
        """Photos [B, C] -> [B, N]. A class without a name gets the mean of the others."""
        logits = np.zeros((len(vectors), len(classes)), np.float32)
        if named := [n for n, name in enumerate(classes) if name in self.vectors]:
            words = np.stack([self.vectors[classes[n]] for n in named])
            found = unit(vectors[:, slice(*self.channels)]) @ words.T
            logits[:, named] = found - found.mean(1, keepdims=True)
        return logits


def text_source(network: Network) -> tuple[str, tuple[int, int]] | None:
    """The published model that has a text tower, and its channels among the network's."""
    backbone, start = network.settings.backbone, 0
    # A run may have trained the backbone away from its text.
    if not backbone.architecture or (network.config.recipe and not backbone.frozen):
        return None
    parts = pretrained.parts_of(backbone.architecture)
    sources = backbone.name.split("+") if parts[1:] else [backbone.name]
    for source, part, width in zip(sources, parts, widths(network), strict=True):
        if part.get("has_text"):
            return source, (start, start + width)
        start += width
    return None


def widths(network: Network) -> list[int]:
    """The channels of each of the joined networks, or of the only one."""
    parts = getattr(network.model.encoder.backbone, "parts", ())
    return [part.width for part in parts] or [network.token_shape[-1]]


def means_something(label: Any) -> bool:
    """Unlike 7, `class_3`, `B` and `n01532829`."""
    return isinstance(label, str) and not MEANINGLESS.fullmatch(label)


def in_words(name: str) -> str:
    """`012.Red_Fox` and `RedFox` -> `Red Fox`."""
    name = re.sub(r"^\d+[._]+(?=\D)", "", name)
    return re.sub(r"[-_/\s]+|(?<=[a-z])(?=[A-Z][a-z])", " ", name).strip()
