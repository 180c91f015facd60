import json
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, environment, train_args
from PIL import Image

from fsl_jax.main import main


def rows(workdir):
    return json.loads((workdir / "results.json").read_text())["results"]


@pytest.mark.slow
def test_the_demonstration_learns(optimised, tmp_path, monkeypatch, capsys):
    """CAN's is a step of the tutorial."""
    monkeypatch.chdir(tmp_path)
    method = "ssformers"
    config = f"--config=configs/{method}.py"
    assert main([config]) == 0
    assert "demonstration" in capsys.readouterr().out

    workdir = tmp_path / f"runs/{method}-glyphs-small"
    assert [row["shots"] for row in rows(workdir)] == [1, 5]
    for after in rows(workdir):
        assert after["accuracy"] > 80  # random weights are near chance
        assert 0 < after["ci95"] < 1
        described = [after[name] for name in ("method", "dataset", "split", "transductive")]
        assert described == [method, "glyphs", "test", None]
    assert list(workdir.glob("tensorboard/train/events.*"))


def test_eval_takes_any_task_and_keeps_the_old_rows(finished_run, tmp_path):
    workdir = shutil.copytree(finished_run("can"), tmp_path / "run")
    before = rows(workdir)
    assert main(["eval", f"--workdir={workdir}"]) == 0
    assert rows(workdir) == before
    assert (
        main(["eval", f"--workdir={workdir}", "--config.eval.ways", "7", "--config.eval.shots=2,3"])
        == 0
    )
    assert rows(workdir)[:1] == before
    assert [(row["ways"], row["shots"]) for row in rows(workdir)[1:]] == [(7, 2), (7, 3)]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--config.train.step=3", "Did you mean train.steps"),
        ("--config.train.steps=many", "whole number"),
        ("--config.train.steps=-1", "train.steps must be from 0"),
        ("--config.eval.ways=1", "eval.ways must be from 2"),
        ("--config.eval.shots=1.5", "whole numbers"),
        ("--config.head.mask_rule=mutal", "Did you mean mutual"),
        ("--config.features.kind=vector", "pyramid, map"),
        ("--config.backbone.pools=4 --config.features.size=8", "at least 16"),
        ("--config.eval.ways=60", "40 classes"),
        ("--config.eval.shots=30", "need 45 images"),
        ("--config.train.queries=50", "--config.train.queries=39"),
        ("--config.eval.unlabeled=5", "labeled_fraction"),
        ("--config.backbone.from_run=nowhere", "holds no run"),
        ("--data.path=x", "Did you mean --config.data.path"),
        ("--wordir=x", "Did you mean --workdir"),
        ("--config=configs/ssformer.py", "Did you mean configs/ssformers.py"),
        ("--config=configs/can.py:cifarfs", "Did you mean cifar_fs"),
        ("--config=configs/can.py:cifar_fs,smal", "Did you mean small"),
        ("--config=configs/can.py:cifar_fs --config.data.path=nowhere", "nowhere"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["--config=configs/ssformers.py", *words.split()]) == 1
    error = capsys.readouterr().err
    assert cause in error
    assert len(error.splitlines()) <= 4
    assert not list(tmp_path.iterdir())


def test_a_small_validation_split_is_named_with_a_cure_that_works(tmp_path, capsys):
    for split, classes in (("train", "abcde"), ("val", "fg"), ("test", "hijkl")):
        for name in classes:
            (folder := tmp_path / "data" / split / name).mkdir(parents=True)
            for i in range(5):
                Image.new("RGB", (16, 16), (ord(name), 40 * i, 0)).save(folder / f"{i}.png")
    args = train_args("protonet:folder", tmp_path / "run", {"data.path": tmp_path / "data"})
    assert main(args) == 1
    error = capsys.readouterr().err
    assert "val split has 2 classes" in error
    assert main([*args, error.split()[-1].rstrip(".")]) == 0


def test_help_shows_this_programs_options(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--help"])
    assert stop.value.code == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("--workdir", "cifar_fs,small", "eval.episodes", "predict"))


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
        packed = set(wheel.namelist())
    sources = [p for p in (ROOT / "fsl_jax").rglob("*.*") if "__pycache__" not in p.parts]
    assert {path.relative_to(ROOT).as_posix() for path in sources} <= packed
    # `-m` prefers the package in the current directory, which has no configs/ beside it.
    command = [sys.executable, "-m", "fsl_jax.main", *train_args("ssformers", "run")]
    subprocess.run(command, cwd=tmp_path, env=environment(), check=True, capture_output=True)
    assert rows(tmp_path / "run")[0]["method"] == "ssformers"
