"""The code of a user's own parts, so that a run can tell when it has been edited.

A part's code is its own definition, and those of the user's that it names, at any remove. Other
definitions in the same file, comments and layout do not count.
"""

import ast
import contextlib
import hashlib
import importlib.util
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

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


def _code(thing: Any, package: str, seen: set[Any]) -> Iterator[str]:
    """Of a class or a function."""
    thing = inspect.unwrap(thing)
    module = sys.modules.get(getattr(thing, "__module__", ""))
    if id(thing) in seen or not module or not _is_users(module, package):
        return
    seen.add(id(thing))
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(thing)))
    except OSError, TypeError, SyntaxError:  # of a notebook's class, only the methods are kept
        methods = filter(callable, vars(thing).values()) if inspect.isclass(thing) else ()
        yield from (line for method in methods for line in _code(method, package, seen))
        return
    yield from _with_what_it_names(tree, module, package, seen)


def _with_what_it_names(
    tree: ast.AST, module: ModuleType, package: str, seen: set[Any]
) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            node.body = node.body[1:] or [ast.Pass()]
    yield ast.unparse(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute):
            *owners, name = ast.unparse(node).split(".")
            home: Any = module
            for owner in owners:
                home = vars(home).get(owner) if isinstance(home, ModuleType) else None
            if isinstance(home, ModuleType) and _is_users(home, package) and name in vars(home):
                yield from _global(home, name, package, seen)


def _global(module: ModuleType, name: str, package: str, seen: set[Any]) -> Iterator[str]:
    """A plain value stands for itself. For any other, which use may change, its assignment does."""
    if (module.__name__, name) in seen or name.startswith("__"):
        return
    seen.add((module.__name__, name))
    if type(value := vars(module)[name]) in (bool, int, float, str):
        # Text may come from the environment, and be nothing to keep in a run's directory.
        plain = hashlib.sha256(ascii(value).encode()).hexdigest() if type(value) is str else value
        yield f"{name} = {plain!r}"
        return
    if callable(value):
        yield from _code(value, package, seen)
    for statement in _statements(module):
        if isinstance(statement, ast.ImportFrom):
            yield from _imported(statement, module, name, package, seen)
        elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            if any(getattr(node, "id", "") == name for t in targets for node in ast.walk(t)):
                yield from _with_what_it_names(statement, module, package, seen)


def _imported(
    statement: ast.ImportFrom, module: ModuleType, name: str, package: str, seen: set[Any]
) -> Iterator[str]:
    relative = "." * statement.level + (statement.module or "")
    home = sys.modules.get(importlib.util.resolve_name(relative, module.__package__))
    for alias in statement.names:
        if (alias.asname or alias.name) == name and home and _is_users(home, package):
            yield from _global(home, alias.name, package, seen)
        elif alias.asname == name:
            yield f"{name} = {alias.name}"


def _statements(module: ModuleType) -> list[ast.stmt]:
    try:
        return ast.parse(inspect.getsource(module)).body
    except OSError, TypeError, SyntaxError:  # a notebook has no file
        return []


def _is_users(module: ModuleType, package: str) -> bool:
    top, file = module.__name__.partition(".")[0], getattr(module, "__file__", None)
    return top != "fsl_jax" and (top == package or bool(file and not file.startswith(LIBRARIES)))
