"""PyTorch checkpoints, as the code of SSFormers, CAN, RFS, FEAT and DeepEMD saves them."""

import argparse
import functools
import pickle
import re
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import unflatten_dict

from fsl_jax.backbones import torch_legacy
from fsl_jax.errors import UserError, check_choice, some
from fsl_jax.types import Variables

State = dict[str, np.ndarray]
Colours = tuple[tuple[float, ...], tuple[float, ...]]  # the pixels' mean and deviation

IMAGENET: Colours = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MINI: Colours = (0.47214064, 0.45330829, 0.40996128), (0.27718385, 0.26775041, 0.28449041)
CIFAR_10: Colours = (0.49137255, 0.48235294, 0.44666667), (0.24705882, 0.24352941, 0.26156863)
CIFAR_100: Colours = (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)
CIFAR_NARROW: Colours = (0.5071, 0.4866, 0.4409), (0.2009, 0.1984, 0.2023)


class Saver(NamedTuple):
    """What a code base does to its images."""

    colours: Colours
    on_cifar: Colours
    cifar_size: int = 84
    crop: float = 1.0


SAVERS = {
    "ssformers": Saver(CIFAR_10, CIFAR_10),
    "can": Saver(IMAGENET, IMAGENET),
    "rfs": Saver(MINI, CIFAR_100, cifar_size=32),
    "feat": Saver(MINI, MINI, crop=84 / 92),
    "deepemd": Saver(CIFAR_10, CIFAR_NARROW, crop=84 / 92),
}
CONTAINERS = ("fsl", "state_dict", "model", "params")  # the entry that holds the weights
FIRST_KERNEL = re.compile(r"(.*?)(layer1\.0\.conv1|layer1\.0|(?<=encoder\.)0\.0)\.weight")
LAYERS = {  # theirs, and ours
    r"(conv|bn)1": r"\1_stem",
    r"layer(\d)\.0\.((conv|bn)\d)": r"block\1.\2",
    r"layer(\d)\.0\.downsample\.0": r"block\1.conv_skip",
    r"layer(\d)\.0\.downsample\.1": r"block\1.bn_skip",
    r"layer(\d)\.0": r"block\1.conv",
    r"layer(\d)\.1": r"block\1.bn",
}
NORMALISATION = {
    "weight": "params.{}.scale",
    "bias": "params.{}.bias",
    "running_mean": "batch_stats.{}.mean",
    "running_var": "batch_stats.{}.var",
}


class Imported(NamedTuple):
    options: dict[str, Any]  # dotted, that make a run's model the file's
    encoder: Variables
    head: Variables  # empty unless the file has the run's head
    unused: list[str]


def is_one(path: str) -> bool:
    """A run is a directory, so any file stands for a checkpoint."""
    return "://" not in path and Path(path).expanduser().is_file()


def read(
    path: str, saved_by: str, dataset: str, take_head: Callable[[State], tuple[Any, Variables]]
) -> Imported:
    """`saved_by` may be empty. `take_head` is a head's `from_torch`."""
    file = Path(path).expanduser().resolve()
    container, state = _tensors(file, file.stat().st_mtime_ns)
    state = dict(state)
    if not (first := next(filter(None, map(FIRST_KERNEL.fullmatch, state)), None)):
        raise UserError(f"{file} holds no ResNet-12 or Conv-64F. Its keys are {some(state, 4)}.")
    saved_by = saved_by or _recognised(file, container, first[1], state)
    check_choice("backbone.saved_by", saved_by, SAVERS)
    layers = _take_layers(state, first[1])
    name, pools = _architecture(layers, saved_by)
    last = [layers.get(f"block{i}.conv3") or layers.get(f"block{i}.conv") for i in (1, 2, 3, 4)]
    if not all(last):
        raise UserError(f"{file} lacks some of the four blocks. It has {some(layers, 6)}.")
    if name == "conv4_bare":
        layers["conv4"] = layers.pop("block4.conv")

    saver, is_cifar = SAVERS[saved_by], dataset in ("cifar_fs", "fc100")
    colours = IMAGENET if name == "conv4_max" else saver.on_cifar if is_cifar else saver.colours
    head_options, head = take_head(state)
    options = {
        "backbone.saved_by": saved_by,
        "backbone.name": name,
        "backbone.widths": tuple(len(layer["weight"]) for layer in last if layer),
        "backbone.pools": pools,
        "backbone.mean": colours[0],
        "backbone.std": colours[1],
        "backbone.crop": saver.crop,
        "features.size": saver.cifar_size if is_cifar else 84,
    } | head_options
    if saver.crop < 1 and not is_cifar:
        options["data.image_size"] = round(84 / saver.crop)
    return Imported(options, _variables(layers), head, sorted(state))


@functools.lru_cache(1)
def _tensors(file: Path, _version: int) -> tuple[str, State]:
    """The file's weights, and the entry that they were under. No code in it can run."""
    if not ((is_old := torch_legacy.is_one(file)) or find_spec("torch")):
        raise UserError(f"Reading {file} needs PyTorch: pip install torch")
    try:
        stored = torch_legacy.load(file) if is_old else _load(file)
    except Exception as error:  # a damaged pickle can fail in any way
        cause = (
            f"holds a {error}, and only weights are read"
            if isinstance(error, UserError)
            else "is not a whole PyTorch file"
        )
        raise UserError(f"{file} {cause}. Save a model's state_dict() with torch.save.") from error
    if not isinstance(stored, Mapping):
        raise UserError(f"{file} holds a {type(stored).__name__}, not a model's state_dict().")
    container = next((name for name in CONTAINERS if isinstance(stored.get(name), Mapping)), "")
    return container, {
        # `module.` is DataParallel's prefix.
        re.sub(r"\bmodule\.", "", key): (
            value.astype(np.float32) if is_old else value.detach().float().numpy()
        )
        for key, value in (stored[container] if container else stored).items()
        if getattr(value, "ndim", 0)  # a count of batches, or an accuracy, is no weight
    }


def _load(file: Path) -> Any:
    import torch

    # Beside their weights, RFS saves its options, and CAN its accuracy as a NumPy number.
    scalar: Any = np.float64(0).__reduce__()[0]
    harmless = [argparse.Namespace, np.dtype, scalar, (scalar, "numpy.core.multiarray.scalar")]
    harmless += [type(np.dtype(code)) for code in "efdil"]
    try:
        with torch.serialization.safe_globals(harmless):
            return torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if needs := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(needs[1]) from error
        raise


def _recognised(file: Path, container: str, prefix: str, state: State) -> str:
    """The same ResNet-12 expects other pixels in each code base, so a guess would be wrong."""
    others = {key.partition(".")[0] for key in state}
    signs = {
        "can": f"{prefix}conv1.weight" in state,
        "ssformers": container == "fsl" or "query" in others,
        "feat": "slf_attn" in others or f"{prefix}0.0.weight" in state,
        "rfs": not prefix and (container == "model" or "classifier" in others),
        "deepemd": not prefix and container == "params",
    }
    if found := [name for name, shows in signs.items() if shows]:
        return found[0]
    likely = "feat or deepemd" if container == "params" else ", ".join(SAVERS)
    raise UserError(
        f"{file} does not show whose code saved it, and that decides how its images are prepared. "
        f"Set --config.backbone.saved_by to {likely}."
    )


def _take_layers(state: State, prefix: str) -> dict[str, State]:
    """Take the backbone's layers out of `state`, under our names."""
    layers: dict[str, State] = {}
    for key in [key for key in state if key.startswith(prefix)]:
        layer, _, leaf = key.removeprefix(prefix).rpartition(".")
        layer = re.sub(r"^(\d)\.", lambda found: f"layer{int(found[1]) + 1}.", layer)
        for theirs, ours in LAYERS.items():
            if leaf in NORMALISATION and (found := re.fullmatch(theirs, layer)):
                layers.setdefault(found.expand(ours), {})[leaf] = state.pop(key)
    if deeper := [key for key in state if re.match(rf"{re.escape(prefix)}layer\d", key)]:
        raise UserError(
            f"The backbone has layers that ResNet-12 and Conv-64F lack: {some(deeper, 3)}."
        )
    return layers


def _architecture(layers: dict[str, State], saved_by: str) -> tuple[str, int]:
    """Our backbone's name, and its pools, which leave no trace among the weights."""
    if "block1.conv" not in layers:
        return "resnet12_strided" if "conv_stem" in layers else "resnet12", 4
    if saved_by == "ssformers":
        return "conv4_leaky" if "block4.bn" in layers else "conv4_bare", 2
    return ("conv4", 3) if saved_by == "rfs" else ("conv4_max", 4)


def _variables(layers: dict[str, State]) -> Variables:
    """A convolution's bias goes into the mean that its BatchNorm takes away."""
    flat = {}
    for name, layer in layers.items():
        if np.ndim(layer.get("weight", 0)) == 4:
            flat[f"params.backbone.{name}.kernel"] = layer["weight"].transpose(2, 3, 1, 0)
            continue
        bias = layers.get(name.replace("bn", "conv"), {}).get("bias", 0)
        for leaf, value in layer.items():
            ours = NORMALISATION[leaf].format(f"backbone.{name}")
            flat[ours] = value - bias if leaf == "running_mean" else value
    return unflatten_dict(flat, ".")
