"""The code of a user's own parts, so that a run can tell when it has been edited.

A part's code is its own definition, and those of the user's that it names, at any remove. Other
definitions in the same file, comments and layout do not count.
"""

import ast
import contextlib
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from fsl_jax import options
from fsl_jax.errors import UserError

LIBRARIES = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))


def of(config: ConfigDict) -> dict[str, str]:
    """The code of each `module:Name` in the config that can be imported."""
    sources = {}
    for option, name in flatten_dict(config.to_dict()).items():
        if option[-1] == "name" and option[0] != "own" and options.names_an_import(str(name)):
            with contextlib.suppress(UserError):  # whatever needs the part will say so
                package = name.partition(":")[0].partition(".")[0]
                sources[name] = "\n".join(_code(options.imported(name), package, set()))
    return sources


def edited(recorded: Mapping[str, str], config: ConfigDict) -> list[str]:
    """The parts that are not as recorded. Both are parsed here, as Pythons print code unalike."""
    return [
        name
        for name, code in of(config).items()
        if name in recorded and ast.dump(ast.parse(code)) != ast.dump(ast.parse(recorded[name]))
    ]


def _code(thing: Any, package: str, seen: set[int]) -> Iterator[str]:
    thing = inspect.unwrap(thing)
    module = sys.modules.get(getattr(thing, "__module__", ""))
    if id(thing) in seen or not module or not _is_users(module, package):
        return
    seen.add(id(thing))
    if not (inspect.isclass(thing) or inspect.isfunction(thing)):
        yield from _code(type(thing), package, seen)
        return
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(thing)))
    except (OSError, TypeError, SyntaxError):  # of a notebook's class, only the methods are kept
        methods = filter(callable, vars(thing).values()) if inspect.isclass(thing) else ()
        yield from (line for method in methods for line in _code(method, package, seen))
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            node.body = node.body[1:] or [ast.Pass()]
    yield ast.unparse(tree)
    for name in dict.fromkeys(map(ast.unparse, _references(tree))):
        value = _looked_up(name, module, package)
        if callable(value):
            yield from _code(value, package, seen)
        elif _is_constant(value):
            yield f"{name} = {value.tolist() if hasattr(value, 'tolist') else value!r}"


def _references(tree: ast.AST) -> Iterator[ast.AST]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute))


def _looked_up(name: str, module: ModuleType, package: str) -> Any:
    """What a dotted name means in a module, as long as it stays within the user's modules."""
    value: Any = module
    for part in name.split("."):
        if not (isinstance(value, ModuleType) and _is_users(value, package)):
            return None
        value = vars(value).get(part)
    return value


def _is_users(module: ModuleType, package: str) -> bool:
    top, file = module.__name__.partition(".")[0], getattr(module, "__file__", None)
    return top != "fsl_jax" and (top == package or bool(file and not file.startswith(LIBRARIES)))


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        return all(map(_is_constant, value.items() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float) or 0 < np.size(getattr(value, "flat", ())) <= 1000
