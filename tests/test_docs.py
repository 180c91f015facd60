"""The docs' examples run as they are written, and their names and links lead somewhere."""

import inspect
import json
import pkgutil
import re
import shlex
import sys

import numpy as np
import pytest
from helpers import PRETRAINING, REDUCED, ROOT, flags

import fsl_jax
from fsl_jax import layers, ops
from fsl_jax.main import main
from fsl_jax.workdir import Workdir

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
SHORT = REDUCED | PRETRAINING


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Does what a page says, in an empty folder. `options` are added to each command."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    saved = []

    def follow(page, options=None):
        names, text = {"__name__": "example"}, (DOCS / page).read_text()
        for before, language, code in re.findall(r"(.*?)```(\w+)\n(.*?)```", text, re.DOTALL):
            if language == "sh":
                for line in code.replace("\\\n", "").splitlines():
                    program, *words = shlex.split(line.removeprefix("PYTHONPATH=. "))
                    assert program == "fsl-jax"
                    assert main([*words, *flags(options or {})]) == 0, line
            elif file := re.search(r"Save\s[^`]*`((\w+)\.py)`", before):
                (tmp_path / file[1]).write_text(code)
                saved.append(file[2])
            else:
                exec(compile(code, page, "exec"), names)

    yield follow
    for module in saved:
        sys.modules.pop(module, None)


def last_row(run):
    return json.loads((run / "results.json").read_text())["results"][-1]


@pytest.mark.slow
def test_the_tutorial(follow, optimised, tmp_path, capsys):
    follow("tutorial.md")
    assert "runs/can: ridge" in capsys.readouterr().out
    assert (tmp_path / "runs/can/figures/attention.png").exists()
    demonstration = json.loads((tmp_path / "runs/can/results.json").read_text())["results"][0]
    assert (demonstration["method"], demonstration["shots"]) == ("can", 1)
    assert demonstration["accuracy"] > 80
    assert last_row(tmp_path / "runs/protonet")["accuracy"] > 80
    assert re.search(
        r"weighted, head.scale=\S+ & 3 & \$[89]\d", (tmp_path / "runs/study/table.tex").read_text()
    )


def test_adding_a_method(follow, pretrained, tmp_path):
    options = {"backbone.from_run": pretrained, "train.steps": 10, "head.scale": 20}
    follow("adding-a-method.md", REDUCED | options)
    row = last_row(run := tmp_path / "runs/weighted_cosine")
    assert (row["method"], row["head"]["scale"]) == ("weighted_cosine", 20)
    assert row["accuracy"] > 60
    assert np.ptp(Workdir(run).trained().weights["head"]["params"]["weights"]) > 0


@pytest.mark.slow
def test_extending(follow, optimised, tmp_path):
    follow("extending.md", SHORT)
    assert all(last_row(run)["accuracy"] > 35 for run in (tmp_path / "runs").iterdir())
    net, mixup, grey = (Workdir(f"runs/{name}").trained() for name in ("my_net", "mixup", "grey"))
    assert net.weights["encoder"]["params"]["backbone"]["Conv_2"]["kernel"].shape[-1] == 48
    assert mixup.about["curve"][-1]["loss"] < mixup.about["curve"][0]["loss"] - 0.3
    assert grey.config.pretrain.augmentations.grey.chance == 0.5


@pytest.mark.slow
def test_the_references_examples(follow, tmp_path):
    follow("api.md")
    assert last_row(tmp_path / "runs/mine")["method"] == "ridge"


def test_the_reference_has_the_real_signatures_and_every_export():
    listed = dict(re.findall(r"`(fsl_jax[\w.]+)(\([^`]*\))?`", (DOCS / "api.md").read_text()))
    for package in (fsl_jax, ops, layers):
        assert {f"{package.__name__}.{name}" for name in package.__all__} <= listed.keys()
    for name, arguments in listed.items():
        found = pkgutil.resolve_name(name)
        if arguments:
            own = inspect.signature(found).parameters.values()
            bare = inspect.Signature([p.replace(annotation=p.empty) for p in own])
            assert arguments.replace('"', "'") == str(bare), name


def test_the_papers_equations_lead_to_functions():
    names = re.findall(
        r"^\|[^|]+\| `([\w.]+)`(?:, `([\w.]+)`)? \|$", (DOCS / "methods.md").read_text(), re.M
    )
    assert len(names) > 15
    for name in filter(None, sum(names, ())):
        assert pkgutil.resolve_name(f"fsl_jax.{name}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_pages_and_headings(page):
    for file, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.is_file(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            anchors = {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}
            assert heading in anchors, (file, heading)
