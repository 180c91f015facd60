"""Options are the fields of dataclasses: of the settings, and of heads, backbones and loss terms.

What is known about an option (its type, default and range) stands with its field.
"""

import dataclasses
import importlib
import inspect
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from fsl_jax.errors import UserError, check_choice, some, suggest

MANY = 2**31 - 1
FLAX_FIELDS = ("parent", "name")


def option(
    default: Any, least: float = 0, most: float = MANY, *, choices: Collection[str] = ()
) -> Any:
    """A field whose value is checked before a run starts. A plain field takes any value.

    Args:
        default: Its value unless the config gives another.
        least: The lowest number allowed; in a tuple, for each item.
        most: The highest.
        choices: For text, the words allowed.

    Example:
        scale: float = option(10.0, least=0.1, most=100)
    """
    return dataclasses.field(default=default, metadata={"range": (least, most), "choices": choices})


def defaults(kind: Any) -> dict[str, Any]:
    """The options of a module or dataclass. A field that cannot be typed is no option."""
    fields: list[Any] = _fields(kind)
    if bare := [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING]:
        raise UserError(f"Every field needs a default. {kind.__name__} has none for {some(bare)}.")
    for f in fields:
        owner = next((cls for cls in kind.__mro__ if f.name in vars(cls)), None)
        if owner and f.name not in inspect.get_annotations(owner):
            raise UserError(
                f"{kind.__name__} sets the field {f.name} without a type, which has no effect. "
                f"Write `{f.name}: {type(f.default).__name__} = ...`."
            )
    return {
        # `scale: float = 10` must take 2.5 too.
        f.name: float(f.default) if f.type in (float, "float") else f.default
        for f in fields
        if _can_be_typed(f.default)
    }


def check(kind: Any, values: Mapping[str, Any], section: str) -> None:
    """Refuse a value that `kind` has no field for, or whose field does not allow it."""
    fields = {f.name: f for f in _fields(kind)}
    for key, value in values.items():
        name = f"{section}.{key}".removeprefix(".")
        if key not in fields:
            hint = suggest(key, fields) or " Options of your own go under `own`."
            raise UserError(f"There is no option {name}.{hint}")
        if choices := fields[key].metadata.get("choices"):
            check_choice(name, value, choices)
        elif not isinstance(value, str) and (limits := fields[key].metadata.get("range")):
            least, most = limits
            for number in value if isinstance(value, tuple) else (value,):
                if not (math.isfinite(number) and least <= number <= most):
                    raise UserError(f"{name} must be from {least:,} to {most:,}, not {number}.")
                if fields[key].type == tuple[int, ...] and not isinstance(number, int):
                    raise UserError(f"{name} takes whole numbers, not {number}.")


def names_an_import(name: str) -> bool:
    """Whether it is written `module:Name`."""
    return bool(re.fullmatch(r"\w[\w.]*:\w+", name))


def imported(name: str, base: type | None = None) -> Any:
    """What `module:Name` names. If `base` is given, that must be a subclass of it."""
    if not names_an_import(name):
        raise UserError(f"Name a part of your own as module:Name, like my_file:Mine, not {name!r}.")
    module_name, _, own_name = name.partition(":")
    try:
        members = vars(importlib.import_module(module_name))
    except ModuleNotFoundError as error:
        raise UserError(f"Cannot import {name}: {error}. Is it on PYTHONPATH?") from error
    if own_name not in members:
        raise UserError(f"{module_name} defines no {own_name}.{suggest(own_name, members)}")
    found = members[own_name]
    if base and not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{name} is not a subclass of {base.__module__}.{base.__name__}.")
    return found


def _fields(kind: Any) -> list[dataclasses.Field[Any]]:
    """A dataclass's fields, less the two that Flax adds to a module. A function has none."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    is_module = hasattr(kind, "parent")
    return [f for f in fields if not (is_module and f.name in FLAX_FIELDS)]


def _can_be_typed(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(type(item) in (int, float) for item in value)
    return isinstance(value, str | int | float)
