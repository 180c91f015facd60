"""The package is built as docs/architecture.md says."""

import ast
import re
import subprocess
import sys

from helpers import ROOT

PACKAGE = ROOT / "fsl_jax"


def levels():
    """Each package's row in the page's table."""
    section = (ROOT / "docs/architecture.md").read_text().split("## Packages")[1].split("##")[0]
    rows = re.findall(r"^\| (`[^|]+) \|", section, re.M)
    return {name: level for level, row in enumerate(rows) for name in re.findall(r"\w+", row)}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fsl_jax"):
            yield from (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)


def test_imports_only_point_up_the_table():
    level, seen = levels(), set()
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        seen.add(own := path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for other in imported_packages(path):
            assert level[other] <= level[own], f"{path} imports {other}"
    assert seen == level.keys()
    assert len(list(PACKAGE.glob("*.py"))) <= 8


def test_the_core_never_sees_a_config_dict():
    for package in ("ops", "layers", "data", "backbones", "heads", "training", "evaluation"):
        for path in (PACKAGE / package).rglob("*.py"):
            assert "ml_collections" not in path.read_text(), path


def test_help_does_not_wait_for_jax():
    code = "import sys, fsl_jax.main, fsl_jax.cli.predict; exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
