"""Heads: one file per method, found by its name. `base.py` has the contract."""

import importlib
import pkgutil
from typing import Any

from fsl_jax import options
from fsl_jax.errors import check_choice
from fsl_jax.heads.base import CentredHead, Head, UnitHead, VectorHead, score

__all__ = ["CentredHead", "Head", "UnitHead", "VectorHead", "build", "find", "names", "score"]

PACKAGES = (__name__, "fsl_jax.learners", "fsl_jax.transductive")


def _modules() -> dict[str, str]:
    return {
        module.name: f"{package}.{module.name}"
        for package in PACKAGES
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__)
        if module.name not in ("base", "variables", "linear", "self_training")
    }


def names() -> list[str]:
    """The names of the heads that come with fsl_jax."""
    return list(_modules())


def find(name: str) -> type[Head]:
    """The head in the file of that name, or an importable one written `module:Class`."""
    if ":" in name:
        return options.imported(name, Head)
    check_choice("head", name, names())
    module = importlib.import_module(_modules()[name])
    return next(
        member
        for member in vars(module).values()
        if isinstance(member, type)
        and issubclass(member, Head)
        and member.__module__ == module.__name__
    )


def build(name: str, **fields: Any) -> Head:
    """The head of that name, with these options in place of its defaults."""
    options.check(kind := find(name), fields, "head")
    return kind(**fields)
