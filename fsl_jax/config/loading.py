"""A config from a file or a stored run, with the overrides of a command line."""

import ast
import contextlib
import importlib.util
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from fsl_jax import heads
from fsl_jax.backbones import torch_files
from fsl_jax.config import defaults, recipes
from fsl_jax.config.settings import STAGES
from fsl_jax.data.settings import FEATURES
from fsl_jax.errors import UserError, suggest
from fsl_jax.runtime import devices

PART_SECTIONS = [f"{stage}.{kind}" for stage in STAGES for kind in defaults.PART_LISTS]
USERS_SECTIONS = ("own", *PART_SECTIONS)  # which hold whatever a user's file put there


def shipped() -> dict[str, Path]:
    """The configs that come with the package: inside it in a wheel, beside it in a checkout."""
    here = Path(__file__).parent
    folder = here / "shipped" if (here / "shipped").is_dir() else here.parents[1] / "configs"
    return {f"configs/{path.name}": path for path in sorted(folder.glob("*.py"))}


def load(spec: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Read a config file, as `--config` does.

    Args:
        spec: `FILE.py[:<dataset>[,<recipe>]]`. FILE may be one of the shipped `configs/`.
        overrides: Dotted options, with values or with text as it would be typed.

    Example:
        config = load("configs/can.py:cifar_fs,small", {"train.steps": 100})
    """
    file, _, argument = spec.partition(".py:")
    file = file if file == spec else f"{file}.py"
    path = Path(file) if Path(file).is_file() else shipped().get(Path(file).as_posix())
    module_spec = path and importlib.util.spec_from_file_location("fsl_jax_config", path)
    if not module_spec or not module_spec.loader:
        raise UserError(
            f"There is no config file {file}.{suggest(file, shipped())} "
            f"These come with fsl_jax: {', '.join(shipped())}."
        )
    module = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    if not hasattr(module, "get_config"):
        raise UserError(f"{file} is not a config file: it defines no get_config().")
    config = module.get_config(argument) if argument else module.get_config()
    overrides = overrides or {}
    _refuse_relabelling(config, file, overrides)
    defaults.complete_backbone(config)
    files_head = config.head.name
    override(config, overrides)
    if config.recipe in ("pretrained", FEATURES):
        recipes.follow_head(config, files_head, overrides)
    override(config, {k: v for k, v in _from_origin(config).items() if k not in overrides})
    return config


def _from_origin(config: ConfigDict) -> dict[str, Any]:
    """The options that weights from PyTorch bring, from their file or through a local run."""
    if torch_files.is_one(source := config.backbone.from_run):
        return from_torch(config).options
    with contextlib.suppress(OSError, ValueError):  # opening the run will say what is wrong
        if source:
            return handed_on(json.loads(Path(source, "config.json").expanduser().read_bytes()))
    return {}


def handed_on(description: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a run took from a PyTorch file, and that its backbone needs wherever it goes."""
    names, theirs = description.get("origin_options", ()), flatten(description.get("config", {}))
    return {
        name: theirs[name] for name in names if not name.startswith(("head.", "features.grids"))
    }


def from_torch(config: ConfigDict) -> torch_files.Imported:
    """What the PyTorch checkpoint that `backbone.from_run` names gives to this run."""
    head, backbone = heads.find(config.head.name), config.backbone
    return torch_files.read(backbone.from_run, backbone.saved_by, config.data.name, head.from_torch)


def _refuse_relabelling(config: ConfigDict, file: str, overrides: Mapping[str, Any]) -> None:
    """The dataset and the recipe set many options. Their names alone would set none of them."""
    dataset = overrides.get("data.name", config.data.name)
    recipe = overrides.get("recipe") if overrides.get("recipe") in recipes.RECIPES else None
    if dataset != config.data.name or recipe not in (None, config.recipe):
        raise UserError(
            "Name the dataset and the recipe after the config file, so that their settings apply: "
            f"--config={file}:{dataset},{recipe or config.recipe}"
        )


def from_stored(stored: Mapping[str, Any], version: int | None = None) -> ConfigDict:
    """A config as JSON holds it. Options that it predates keep their defaults.

    `version` is the format of the run or the classifier that held it.
    """
    config, values = defaults.defaults(stored["head"]["name"]), flatten(stored)
    starts = tuple(f"{section}." for section in USERS_SECTIONS)
    users = {name: values.pop(name) for name in list(values) if name.startswith(starts)}
    override(config, values)
    users = {name: tuple(v) if isinstance(v, list) else v for name, v in users.items()}
    config.update(ConfigDict(unflatten_dict(users, sep=".")))
    # In format 1, `auto` meant float32 on every CPU.
    if version == 1 and config.precision == "auto" and devices.on_cpu():
        config.precision = "float32"
    return config


def flatten(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    return flatten_dict(config.to_dict() if isinstance(config, ConfigDict) else config, sep=".")


def override(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    """Set dotted options, from values or from text as typed.

    A new name for the head, the backbone, a term or an augmentation brings that part's options.
    """
    if (head := overrides.get("head.name", config.head.name)) != config.head.name:
        defaults.switch_head(config, head)
    if (backbone := str(overrides.get("backbone.name", ""))) not in ("", config.backbone.name):
        defaults.switch_backbone(config, backbone)
    for name, value in overrides.items():
        found = re.fullmatch(r"(\w+\.\w+)\.(\w+)\.name", name)
        if found and found[1] in PART_SECTIONS and value != flatten(config).get(name):
            config[found[1]][found[2]] = defaults.part(value)
    known = flatten(config)
    for name, value in overrides.items():
        if name not in known:
            hint = suggest(name, known) or " docs/configuration.md lists the options."
            raise UserError(f"There is no option {name}.{hint}")
        if name == "eval.ways":  # one number, or several
            ways = _convert(name, value, ())
            with config.ignore_type():
                config.eval.ways = ways[0] if len(ways) == 1 else ways
        else:
            config.update_from_flattened_dict({name: _convert(name, value, known[name])})
    defaults.resolve(config)


def _convert(name: str, given: Any, current: Any) -> Any:
    value = os.fspath(given) if isinstance(given, os.PathLike) else given
    if isinstance(given, str) and not isinstance(current, str):
        try:
            value = ast.literal_eval(given.strip().capitalize() or "()")
        except ValueError, SyntaxError:
            value = None
    if current is None:  # a user's own option, which has no type to go by
        raise UserError(f"{name} is None in the config file. Give it a default of its own type.")
    if isinstance(current, tuple):
        items = tuple(value) if isinstance(value, tuple | list) else (value,)
        if all(type(item) in (int, float) for item in items):
            return items
    elif isinstance(current, str | bool):
        if isinstance(value, type(current)):
            return value
    elif type(value) in (int, float) and (isinstance(current, float) or value % 1 == 0):
        return type(current)(value)
    wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    raise UserError(f"{name} takes {wanted.get(type(current), 'numbers like 1,5')}, not {given!r}.")
