"""A published model's files, from the Hugging Face hub or from a folder."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from fsl_jax.errors import UserError

DEFAULT = "facebook/dinov2-small"
CONFIG, WEIGHTS = "config.json", "model.safetensors"
SHARDS = f"{WEIGHTS}.index.json"


class Absent(UserError):
    """The model is there, and has no such file."""


def description(source: str, name: str) -> dict[str, Any]:
    path = locate(source, name)
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a model's description: {error}.") from error


class Tensors(Mapping[str, np.ndarray]):
    """The weights, from one file or from its shards. Each is read when it is asked for."""

    def __init__(self, source: str) -> None:
        try:
            paths = [locate(source, WEIGHTS)]
        except Absent as absent:
            try:
                shards = description(source, SHARDS).get("weight_map", {})
            except Absent:
                raise absent from None
            paths = [locate(source, Path(name).name) for name in sorted(set(shards.values()))]
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                file = safetensors.safe_open(path, "numpy")
            except safetensors.SafetensorError as error:
                raise UserError(f"{path} is damaged ({error}). Download it again.") from error
            self._files |= dict.fromkeys(file.keys(), file)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._files[name].get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def rows(self, name: str, numbers: np.ndarray) -> np.ndarray:
        """`self[name][numbers]` in float32, without reading the other rows."""
        table = self._files[name].get_slice(name)
        distinct, places = np.unique(numbers, return_inverse=True)
        rows = [table[row : row + 1] for row in distinct.tolist()]
        return np.concatenate(rows, dtype=np.float32)[places]


def locate(source: str, name: str) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir():
        if not (folder / name).is_file():
            raise Absent(
                f"{folder.resolve()} has no {name}. A model's folder holds {CONFIG} and {WEIGHTS}."
            )
        return folder / name
    # What is plainly a mistyped path is not sent to the hub.
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII):
        raise UserError(
            f"There is no folder {folder.resolve()}, and {source} is not a hub name like {DEFAULT}."
        )
    import huggingface_hub  # slow to import, and a saved model does not need it

    if isinstance(cached := huggingface_hub.try_to_load_from_cache(source, name), str):
        return Path(cached)
    if cached:  # the cache's mark for a file that the hub has said it lacks
        raise Absent(f"{source} has no {name}.")
    try:
        return Path(huggingface_hub.hf_hub_download(source, name))
    except Exception as error:  # the types vary with the hub client's version and HTTP library
        answered = getattr(getattr(error, "response", None), "status_code", 0) == 404
        raise (Absent if answered else UserError)(
            f"There is no folder {source}, and the hub did not give its {name} "
            f"({type(error).__name__}). Check the name. Without a network, copy {CONFIG} and "
            f"{WEIGHTS} from https://huggingface.co/{source}/tree/main into a folder, and give "
            "that folder in place of the name."
        ) from error
