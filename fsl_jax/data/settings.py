"""The datasets that have a name, and the options under `data`."""

import dataclasses
from typing import NamedTuple

from fsl_jax.options import option


class Preset(NamedTuple):
    image_size: int
    training_images: int = 38_400  # turns a paper's epochs into steps
    benchmark: bool = True
    flip: bool = True  # a mirrored character is another character


FEATURES = "features"  # computed elsewhere, and given in place of images

DATASETS = {
    "glyphs": Preset(32, benchmark=False, flip=False),
    "cifar_fs": Preset(32),
    "fc100": Preset(32, 36_000),
    "mini_imagenet": Preset(84),
    "tiered_imagenet": Preset(84, 448_695),
    "cub": Preset(84, 5_885),
    "omniglot": Preset(28, 19_280, flip=False),
    "folder": Preset(84, benchmark=False),
    "tfds": Preset(84, benchmark=False),
    FEATURES: Preset(32, benchmark=False, flip=False),
}


@dataclasses.dataclass(frozen=True)
class DataSettings:
    name: str = option("glyphs", choices=tuple(DATASETS))
    path: str = ""
    labels: str = ""
    image_size: int = option(32, 8, 1024)
    max_image_size: int = option(0, 0, 1024)
    split_seed: int = option(0)
    resplit: bool = False
    test_all: bool = False
    numbered_by_split: bool = False
    skip_unreadable: bool = False
    labeled_fraction: float = option(1.0, 0.001, 1)
    device_gb: float = option(0.0)
