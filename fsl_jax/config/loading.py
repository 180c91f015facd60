"""A config from a file or a stored run, with the overrides of a command line."""

import ast
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from fsl_jax import heads
from fsl_jax.config.defaults import defaults, resolve
from fsl_jax.config.recipes import RECIPES
from fsl_jax.errors import UserError, suggest


def shipped() -> dict[str, Path]:
    """The configs that come with the package: inside it in a wheel, beside it in a checkout."""
    here = Path(__file__).parent
    folder = here / "shipped" if (here / "shipped").is_dir() else here.parents[1] / "configs"
    return {f"configs/{path.name}": path for path in sorted(folder.glob("*.py"))}


def load(spec: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """The config `FILE.py[:<dataset>[,<recipe>]]`."""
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
    _refuse_relabelling(config, file, overrides or {})
    override(config, overrides or {})
    return config


def _refuse_relabelling(config: ConfigDict, file: str, overrides: Mapping[str, Any]) -> None:
    """The dataset and the recipe set many options. Their names alone would set none of them."""
    dataset = overrides.get("data.name", config.data.name)
    recipe = overrides.get("recipe") if overrides.get("recipe") in RECIPES else None
    if dataset != config.data.name or recipe not in (None, config.recipe):
        raise UserError(
            "Name the dataset and the recipe after the config file, so that their settings apply: "
            f"--config={file}:{dataset},{recipe or config.recipe}"
        )


def from_stored(stored: Mapping[str, Any]) -> ConfigDict:
    """A config as JSON holds it. Options that it predates keep their defaults."""
    config = defaults(stored["head"]["name"])
    override(config, flatten(stored))
    return config


def flatten(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    return flatten_dict(config.to_dict() if isinstance(config, ConfigDict) else config, sep=".")


def override(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    """Set dotted options, from values or from text as typed. A new `head.name` resets `head`."""
    if (head := overrides.get("head.name", config.head.name)) != config.head.name:
        config.head, config.method = ConfigDict(heads.default_options(head)), head
    known = flatten(config)
    for name, value in overrides.items():
        if name not in known:
            hint = suggest(name, known) or " docs/configuration.md lists the options."
            raise UserError(f"There is no option {name}.{hint}")
        config.update_from_flattened_dict({name: _convert(name, value, known[name])})
    resolve(config)


def _convert(name: str, given: Any, current: Any) -> Any:
    value = given
    if isinstance(given, str) and not isinstance(current, str):
        try:
            value = ast.literal_eval(given.strip().capitalize() or "()")
        except (ValueError, SyntaxError):
            value = None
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
