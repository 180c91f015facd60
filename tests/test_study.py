"""A sweep over the user's own configs, values and seeds."""

import csv
import shutil

import chex
import numpy as np
import pytest
from helpers import FLOAT32, TINY, flags

from fsl_jax import experiment
from fsl_jax.config import loading
from fsl_jax.errors import UserError
from fsl_jax.evaluation import results
from fsl_jax.main import main
from fsl_jax.sweeps import study
from fsl_jax.workdir import Workdir

QUICK = TINY | FLOAT32 | {"pretrain.validations": 0, "train.validations": 0}
CONFIGS = "--config=configs/protonet.py", "--config=configs/matching.py"


def sweep(root, *words):
    return main(["sweep", f"--workdir={root}", *flags(QUICK), *words])


@pytest.mark.slow
def test_it_shares_chooses_tests_and_resumes(tmp_path, monkeypatch, capsys):
    words = *CONFIGS, "--vary=head.metric=euclidean,cosine", "--seeds=2", "--format=latex"
    assert sweep(tmp_path, *words) == 0
    assert len(list(tmp_path.glob("pretrain-*/seed-*"))) == 2
    rows = {
        folder.name: [row for run in sorted(folder.iterdir()) for row in results.read(Workdir(run))]
        for folder in tmp_path.iterdir()
        if folder.is_dir()
    }

    def accuracies(name, split):
        return [row["accuracy"] for row in rows[name] if row["split"] == split]

    worse, better = sorted(
        (name for name in rows if "metric" in name),
        key=lambda name: np.mean(accuracies(name, "val")),
    )
    assert {name for name in rows if accuracies(name, "test")} == {better, "matching"}
    assert np.mean(accuracies(worse, "val")) < np.mean(accuracies(better, "val"))
    chosen, _ = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert float(chosen["accuracy"]) == pytest.approx(np.mean(accuracies(better, "test")), abs=1e-3)
    assert float(chosen["sd"]) == pytest.approx(
        np.std(accuracies(better, "test"), ddof=1), abs=1e-3
    )

    # Sharing a pre-training changes no weight.
    experiment.run(loading.load("configs/matching.py", QUICK | {"seed": 1}), tmp_path / "alone")
    alone, shared = (
        Workdir(tmp_path / name).trained().weights for name in ("alone", "matching/seed-1")
    )
    chex.assert_trees_all_equal(alone, shared)

    capsys.readouterr()
    monkeypatch.delattr(experiment, "run")
    monkeypatch.delattr(experiment, "retest")
    assert sweep(tmp_path, *words) == 0
    assert (tmp_path / "table.tex").read_text() in capsys.readouterr().out
    moved = (tmp_path / "matching").rename(tmp_path / "moved")
    shutil.rmtree(next(tmp_path.glob("pretrain-*")))
    assert main(["compare", str(moved), "--format=csv", "--costs"]) == 0
    (line,) = csv.DictReader(capsys.readouterr().out.splitlines())
    assert line["seeds"] == "2" and 0 < float(line["ms_per_query"]) < 1000


@pytest.mark.parametrize(
    ("varied", "pretrainings"),
    [
        ("train.learning_rate=1,2", 1),
        ("features.grids=(2,1),(3,)", 1),
        ("pretrain.learning_rate=1,2", 2),
        ("features.size=16,24", 2),
    ],
)
def test_runs_share_a_pretraining_only_if_it_is_the_same(varied, pretrainings, tmp_path):
    planned = study.plan(
        ["configs/can.py", "configs/ssformers.py"], [varied], 1, Workdir(tmp_path), {}
    )
    jobs = [job for own in planned for each in own for job in each.validations]
    assert len({str(job.workdir) for job in jobs}) == 4
    assert len({str(job.after.workdir) for job in jobs}) == pretrainings


def test_values_that_bring_an_easier_test_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"eval\.shots follows"):
        study.plan(["configs/can.py:cifar_fs"], ["train.shots=1,5"], 1, Workdir(tmp_path), {})


def test_features_without_a_split_are_chosen_on_other_classes_than_the_tested(tmp_path, capsys):
    def save(seed):
        features = np.random.default_rng(seed).normal(size=(600, 4))
        np.savez(tmp_path / "f.npz", features=features, labels=np.arange(600) % 30)

    words = [
        "sweep",
        "--config=configs/protonet.py:features",
        "--vary=head.metric=cosine,euclidean",
    ]
    words += flags({"data.path": tmp_path / "f.npz", "eval.episodes": 5, "eval.shots": 1})
    save(0)
    assert main([*words, f"--workdir={tmp_path / 'study'}"]) == 0
    assert "val classes" in (tmp_path / "study/validation.md").read_text()
    assert "test classes" in (tmp_path / "study/table.md").read_text()
    save(1)
    assert main([*words, f"--workdir={tmp_path / 'study'}"]) == 1
    assert "its images were others" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--vary=train.learning_rat=1,2"], "Did you mean train.learning_rate?"),
        (["--vary=train.learning_rate"], "--vary=NAME=A,B"),
        (["--vary=train.learning_rate=1,fast"], "takes a number"),
        (["--vary=seed=1,2"], "--seeds=3"),
        (["--vary=eval.ways=5,10"], "changes the test"),
        (["--vary=train.ways=5,5000"], "train.ways=5000: The train split has"),
        (["--vary=train.steps=1,2"], "given twice"),
        (["--vary=data.labeled_fraction=0.5,1"], "changes the test"),
        (["--seeds=0"], "at least one seed"),
        (["methods"], "either --config=FILE or"),
        ([CONFIGS[0]], "Two configs are called protonet"),
    ],
)
def test_a_mistake_is_named_before_any_training(words, cause, tmp_path, capsys):
    assert sweep(tmp_path, CONFIGS[0], *words) == 1
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
