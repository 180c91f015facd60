"""Every method as users run it: from its config, on a finished run, and newly written."""

import json
import shutil
from pathlib import Path

import chex
import numpy as np
import pytest
from albums import photos
from episodes import PARAMETER_FREE
from helpers import PRETRAINING, flags, reduced_run, train_args

from fsl_jax import FewShotClassifier, experiment, heads
from fsl_jax.config import loading
from fsl_jax.data import datasets
from fsl_jax.evaluation import assessment, inference
from fsl_jax.main import main
from fsl_jax.model.network import Network
from fsl_jax.workdir import Workdir


def last_row(workdir):
    return json.loads((workdir / "results.json").read_text())["results"][-1]


def test_every_head_has_a_config():
    assert {Path(file).stem for file in loading.shipped()} >= set(heads.names())


EPISODIC = [name for name in heads.names() if loading.load(f"configs/{name}.py").train.steps]
LEARNING = ["can", "ssformers"]  # the others take two steps, for time's sake


@pytest.fixture(scope="module")
def half_trained(tmp_path_factory):
    """A backbone that leaves the episodic stage much to teach."""
    workdir = tmp_path_factory.mktemp("half_trained") / "run"
    reduced_run("simpleshot", workdir, PRETRAINING | {"pretrain.steps": 200})
    return workdir


@pytest.mark.parametrize("method", ["can", pytest.param("ssformers", marks=pytest.mark.slow)])
def test_config_beats_its_untrained_self(method, half_trained, optimised, tmp_path):
    """Both sides start from one backbone, so all of the gain comes from the head's own loss."""
    options = {"backbone.from_run": str(half_trained), "eval.episodes": 300}
    options |= {"eval.images_per_class": 10, "train.steps": 200, "train.ways": 10}
    options |= {"train.queries": 2, "train.global_weight": 0.0, "train.backbone_rate": 1.0}
    # At a rate of 0 the steps still move BatchNorm's statistics, which is no merit of the loss.
    untrained, trained = (
        reduced_run(method, tmp_path / str(rate), options | {"train.learning_rate": rate})
        for rate in (0.0, 3e-3)
    )
    assert trained > untrained + 5


@pytest.mark.parametrize(
    "method", sorted(set(heads.names()) - {*LEARNING, *PARAMETER_FREE, "maml"})
)
@pytest.mark.slow
def test_a_config_runs_from_a_pre_training(method, pretrained, tmp_path):
    options = {"backbone.from_run": str(pretrained), "eval.episodes": 10, "train.queries": 1}
    accuracy = reduced_run(method, tmp_path, options | {"train.steps": 2 * (method in EPISODIC)})
    assert accuracy > (0 if method in ("leo", "relation") else 40)  # those start from nothing


@pytest.mark.slow
def test_each_generation_starts_afresh_and_learns_from_the_one_before(
    pretrained, optimised, tmp_path
):
    options = PRETRAINING | {"backbone.from_run": str(pretrained), "pretrain.distill_weight": 1.0}
    assert (
        reduced_run("rethink_distill", tmp_path, options | {"pretrain.steps": 200}) > 60
    )  # by no label
    curve = Workdir(tmp_path).trained().about["curve"]
    assert curve[0]["loss"] > 2 * curve[-1]["loss"]


@pytest.mark.parametrize("name", PARAMETER_FREE)
def test_eval_puts_a_parameter_free_head_on_a_finished_run(name, pretrained, tmp_path):
    workdir = shutil.copytree(pretrained, tmp_path / "run")
    assert main(["eval", f"--workdir={workdir}", f"--config.head.name={name}"]) == 0
    row, head = last_row(workdir), heads.find(name)
    assert row["method"] == row["head"]["name"] == name
    assert row["transductive"] == (name if head.transductive else None)
    assert row["features"]["kind"] == head.feature_kinds[0]
    assert row["accuracy"] > 60


@pytest.mark.parametrize("name", ["protonet", "can", "ssformers", "dn4"])
def test_eval_report_and_predict_reopen_a_run_with_the_same_head(
    name, pretrained, tmp_path, monkeypatch
):
    workdir, opened, changed = shutil.copytree(pretrained, tmp_path / "run"), [], Network.changed
    monkeypatch.setattr(
        Network, "changed", lambda *a, **k: opened.append(changed(*a, **k)) or opened[-1]
    )
    for verb in ("eval", "report"):
        assert main([verb, f"--workdir={workdir}", f"--config.head.name={name}"]) == 0
    FewShotClassifier(workdir, name).fit(*photos([1, 1]))
    assert len(opened) == 3
    for other in opened[1:]:
        assert (other.model.head, other.model.encoder) == (
            opened[0].model.head,
            opened[0].model.encoder,
        )
        chex.assert_trees_all_equal(other.weights["head"], opened[0].weights["head"])
    assert last_row(workdir)["accuracy"] > 50


def test_eval_drops_what_only_the_runs_own_head_could_use(tmp_path):
    semi = {"data.labeled_fraction": "0.5", "eval.unlabeled": "2", "eval.self_training": "true"}
    reduced_run("ssformers", tmp_path, semi | {"eval.episodes": "20", "eval.images_per_class": "8"})
    (row,) = experiment.retest(tmp_path, {"head.name": "tim"})
    assert (row["features"]["kind"], row["unlabeled"], row["transductive"]) == ("pyramid", 0, "tim")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head.name": "feat"}, "backbone.from_run"),
        ({"head.name": "dn4", "features.kind": "vector"}, "map, pyramid"),
        ({"head.name": "ridge", "head.penalty": "0"}, "head.penalty"),
    ],
)
def test_eval_refuses_a_head_that_cannot_work(options, message, pretrained, capsys):
    assert main(["eval", f"--workdir={pretrained}", *flags(options)]) == 1
    assert message in capsys.readouterr().err


def test_a_transductive_head_refuses_episodic_training(tmp_path, capsys):
    assert main(train_args("tim", tmp_path)) == 1
    assert "train.steps=0" in capsys.readouterr().err


def test_a_new_run_starts_from_anothers_backbone(pretrained, tmp_path):
    options = {"backbone.from_run": str(pretrained), "backbone.frozen": "true", "train.steps": "2"}
    reduced_run("feat", tmp_path, options)
    ours, theirs = (Workdir(path).trained().weights for path in (tmp_path, pretrained))
    chex.assert_trees_all_equal(ours["encoder"], theirs["encoder"])
    assert ours["head"]["params"]["adapt"]["out"]["kernel"].any()


def test_simpleshot_is_tested_around_the_mean_of_the_training_classes(
    pretrained, tmp_path, monkeypatch
):
    evaluate, tested = assessment.outcomes, []
    monkeypatch.setattr(
        assessment, "outcomes", lambda *args: tested.append(args) or evaluate(*args)
    )
    experiment.retest(shutil.copytree(pretrained, tmp_path / "run"), {})
    config = Workdir(pretrained).trained().config
    encoder = Workdir(pretrained).trained().network.encoder
    (tokens,) = inference.embed(encoder, [None], datasets.load(config.data).splits["train"].images)
    mean = tested[0][1][0].variables["training"]["mean"]
    np.testing.assert_allclose(mean, tokens.mean((0, 1)), atol=0.05 * tokens.std())
