"""Heads: one file per method, found by its name."""

import dataclasses
import importlib
import pkgutil
from typing import Any

from fsl_jax import transductive
from fsl_jax.errors import UserError, check_choice, some
from fsl_jax.heads.base import CentredHead, Head, UnitHead, VectorHead

__all__ = [
    "CentredHead",
    "Head",
    "UnitHead",
    "VectorHead",
    "build",
    "default_options",
    "find",
    "names",
]


def _modules() -> dict[str, str]:
    packages = {__name__: __path__, transductive.__name__: transductive.__path__}
    return {
        module.name: f"{package}.{module.name}"
        for package, path in packages.items()
        for module in pkgutil.iter_modules(path)
        if module.name not in ("base", "self_training")
    }


def names() -> list[str]:
    return list(_modules())


def find(name: str) -> type[Head]:
    """The head in the file of that name, or an importable one written `module:Class`."""
    module_name, _, class_name = name.partition(":")
    if not class_name:
        check_choice("head", name, names())
        module_name = _modules()[name]
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(f"Cannot import the head {name}: {error}. Is it on PYTHONPATH?") from error
    for member_name, member in vars(module).items():
        if not (isinstance(member, type) and issubclass(member, Head)):
            continue
        if member_name == class_name or (not class_name and member.__module__ == module_name):
            return member
    raise UserError(f"{name} is not a subclass of fsl_jax.heads.Head.")


def default_options(name: str) -> dict[str, Any]:
    """What `config.head` holds. A field that cannot be typed, such as a function, is no option."""
    fields = [f for f in dataclasses.fields(find(name)) if f.name not in ("parent", "name")]
    if bare := [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING]:
        raise UserError(f"Every field of a head needs a default. {name} has none for {some(bare)}.")
    return {"name": name} | {f.name: f.default for f in fields if _can_be_typed(f.default)}


def _can_be_typed(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(type(item) in (int, float) for item in value)
    return isinstance(value, str | int | float)


def build(name: str, **options: Any) -> Head:
    return find(name)(**options)
