"""Datasets that TensorFlow Datasets has prepared, read without TensorFlow."""

import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsl_jax.data.readers.listing import UNSPLIT, Classes, Found, Listing, Row, Tree, pool
from fsl_jax.data.readers.names import split_of
from fsl_jax.errors import UserError, some
from fsl_jax.runtime.console import progress


def find_prepared(tree: Tree) -> Iterator[Found]:
    for folder, names in tree.files.items():
        if "dataset_info.json" in names and "features.json" in names:
            yield Found(folder, "a TFDS dataset", functools.partial(_read, folder, tree.scratch))


def _read(folder: Path, scratch: Path) -> Listing:
    import tensorflow_datasets as tfds  # which takes seconds

    try:
        builder = tfds.builder_from_directory(folder)
        # Other splits, such as Omniglot's `small1`, repeat these or have no labels.
        names = [name for name in builder.info.splits if split_of(name)] or builder.info.splits
        parts = {name: _read_split(builder, name, scratch / f"{name}.encoded") for name in names}
    except UserError:
        raise
    except Exception as error:  # TFDS, protobuf and ArrayRecord each have types of their own
        raise UserError(f"The TFDS dataset in {folder} cannot be read: {error}") from error
    classes = pool(parts.values())
    splits = {split_of(name) or UNSPLIT: part for name, part in parts.items() if part}
    if len(splits) > 1 and sum(map(len, splits.values())) == len(classes):
        return Listing(splits)
    return Listing({UNSPLIT: classes})  # TFDS divided each class's images, not the classes


def _read_split(builder: Any, split: str, copy: Path) -> Classes:
    """Copies the encoded images to a file in which the decoder can seek."""
    from tensorflow_datasets import features
    from tensorflow_datasets.proto import tf_example_pb2

    image_key, label_key = (_key(builder.info, k) for k in (features.Image, features.ClassLabel))
    names, count = builder.info.features[label_key].names, builder.info.splits[split].num_examples
    classes: Classes = {}
    spans: list[tuple[int, int]] = []  # each image's start and length
    where = f"{builder.info.name}'s {split} split"

    def fetch(number: int) -> bytes:
        with copy.open("rb") as file:
            file.seek(spans[number][0])
            return file.read(spans[number][1])

    with copy.open("wb") as file, progress(f"read {split}", count, "image") as bar:
        for number, record in enumerate(_records(builder, split)):
            example = tf_example_pb2.Example.FromString(record).features.feature
            spans.append((file.tell(), file.write(example[image_key].bytes_list.value[0])))
            if (label := example[label_key].int64_list.value[0]) >= 0:  # -1 is a withheld label
                classes.setdefault(names[label], []).append(Row(where, fetch, number))
            bar.update()
    if len(spans) != count:
        raise ValueError(f"its {split} split has {len(spans):,} of {count:,} examples.")
    return classes


def _key(info: Any, kind: type) -> str:
    keys = [key for key, feature in info.features.items() if isinstance(feature, kind)]
    named = (*(info.supervised_keys or ()), "image", "label")
    chosen = [key for key in named if key in keys][:1] or keys
    if len(chosen) != 1:
        raise UserError(
            f"{info.name} is not an image classification set: it needs one {kind.__name__} "
            f"feature, and has the features {some(info.features.keys())}."
        )
    return str(chosen[0])


def _records(builder: Any, split: str) -> Iterator[bytes]:
    from tensorflow_datasets import core, decode

    if builder.info.file_format not in (None, core.FileFormat.TFRECORD):
        raw = decode.DeserializeMethod.RAW_BYTES
        source = builder.as_data_source(split, deserialize_method=raw)
        for start in range(0, len(source), 256):
            yield from source.__getitems__(range(len(source))[start : start + 256])
        return
    # TFDS reads TFRecord only through TensorFlow. A record is: length, CRC, content, CRC.
    for shard in builder.info.splits[split].filepaths:
        with Path(shard).open("rb") as file:
            while header := file.read(12):
                (length,) = struct.unpack("<Q4x", header)
                if length + 4 > Path(shard).stat().st_size - file.tell():
                    raise ValueError(f"{shard} is cut off or damaged.")
                yield file.read(length + 4)[:-4]
