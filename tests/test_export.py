"""`fsl-jax export` makes a small run that serves as the whole one."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import contents, train_args
from released import make

from fsl_jax import experiment
from fsl_jax.errors import UserError
from fsl_jax.evaluation import results
from fsl_jax.main import main
from fsl_jax.workdir import Workdir, export


def exported(run, out, *more):
    assert main(["export", f"--workdir={run}", f"--out={out}", *more]) == 0
    return Workdir(out)


def test_a_copy_has_the_weights_curves_and_results_and_no_more(finished_run, tmp_path):
    run = Workdir(finished_run("can"))
    copy = exported(run, tmp_path / "copy")
    np.testing.assert_equal(copy.trained().weights, run.trained().weights)
    assert list(copy.curves()) == ["pretrain", "train"]
    assert copy.curves() == run.curves()
    (row,) = results.read(copy)
    assert [row] == results.read(run)
    np.testing.assert_equal(results.accuracies(copy, row), results.accuracies(run, row))
    parts = {path.name for path in tmp_path.glob("copy/checkpoints/*/*/*") if path.is_dir()}
    assert parts == {"about", "best"}
    assert experiment.retest(copy.path, {})[0]["accuracy"] == row["accuracy"]
    assert main(train_args("can", copy)) == 0  # its own command finds it finished


def test_float16_rounds_the_matrices_and_leaves_the_results_behind(finished_run, tmp_path):
    run = Workdir(finished_run("can"))
    copy = exported(run, tmp_path / "copy", "--float16")
    assert not results.read(copy)
    rounded = jax.tree.map(
        lambda x: x.astype(np.float16).astype(np.float32) if x.ndim > 1 else x,
        run.trained().weights,
    )
    rows = experiment.retest(copy.path, {})
    again = exported(copy, tmp_path / "again")
    assert [row["accuracy"] for row in results.read(again)] == [rows[0]["accuracy"]]
    for one in (copy, again):
        np.testing.assert_equal(weights := one.trained().weights, rounded)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(weights)} == {"float32"}


def test_weights_past_the_range_of_float16_are_refused():
    with pytest.raises(UserError, match="too large for float16"):
        export._halved({"head": {"kernel": np.full((2, 2), -7e4, np.float32)}})


def test_a_copy_tells_nothing_of_this_machines_folders(finished_run, tmp_path):
    source = shutil.copytree(finished_run("can"), tmp_path / "private" / "source")
    images = make.write_images(tmp_path / "private" / "images")
    options = {"backbone.from_run": source, "data.path": images, "pretrain.steps": 0}
    options |= {"train.steps": 0, "eval.ways": 2, "eval.queries": 1}
    assert main(train_args("can:folder,small", tmp_path / "run", options)) == 0
    copy = exported(tmp_path / "run", tmp_path / "copy")
    assert any(b"private" in text for text in contents(tmp_path / "run").values())
    assert not any(bytes(tmp_path) in text for text in contents(tmp_path / "copy").values())
    (before,), (after,) = results.read(copy), experiment.retest(copy.path, {"data.path": images})
    assert (after["fingerprint"], after["accuracy"]) == (before["fingerprint"], before["accuracy"])


def test_a_released_run_exports(tmp_path):
    shutil.unpack_archive(Path(make.__file__).with_name("format-1.zip"), tmp_path)
    name = next(name for name, (_, _, stop) in make.RUNS.items() if not stop)
    run, copy = Workdir(tmp_path / name), exported(tmp_path / name, tmp_path / "copy")
    np.testing.assert_equal(copy.trained().weights["encoder"], run.trained().weights["encoder"])
    assert copy.trained().config.precision == "float32"


def test_nothing_is_written_over(finished_run, tmp_path, capsys):
    run = shutil.copytree(finished_run("can"), tmp_path / "run")
    before = contents(tmp_path)
    for out, message in {run: "holds a run already", tmp_path: "not a run's directory"}.items():
        assert main(["export", f"--workdir={run}", f"--out={out}"]) == 1
        assert message in capsys.readouterr().err
    assert contents(tmp_path) == before
