"""A figure is of the classes, the code and the weights that the user meant, or says otherwise."""

import dataclasses
import importlib
import os
import shutil
import sys

import chex
import pytest
import stored
from helpers import TINY, contents
from stored import noise

from fsl_jax import experiment
from fsl_jax.config import checks, loading, sources
from fsl_jax.data import datasets
from fsl_jax.errors import UserError
from fsl_jax.evaluation import compare, formats, published
from fsl_jax.experiment import origins
from fsl_jax.model import building
from fsl_jax.workdir import Workdir

UNTRAINED = TINY | {"pretrain.steps": 0, "train.steps": 0, "data.image_size": 8}
HEAD = '''
import functools
import jax.numpy as jnp
import helper
from fsl_jax.heads.protonet import ProtoNet

SCALE = 2.0
CALLS, SHIFT = [], jnp.zeros(1)
STEPS = {"last": functools.partial(helper.finish)}

class Mine(ProtoNet):
    def __call__(self, state, query, training=None):
        """Scaled."""
        scores = super().__call__(state, query)
        CALLS.append(1)
        return scores._replace(logits=STEPS["last"](SCALE * scores.logits + SHIFT))

class Other(Mine):
    size: int = 1
'''


def photos(folder, prefix="a"):
    return str(stored.class_folders(folder, noise([f"{prefix}{n:02d}" for n in range(20)], 4)))


def configured(path, **options):
    return loading.load("configs/protonet.py:folder", UNTRAINED | {"data.path": path} | options)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    experiment.run(configured(photos(folder / "photos")), folder / "run")
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original / "run", tmp_path / "run")


def test_other_classes_are_all_tested_and_the_runs_own_keep_their_split(original, run, tmp_path):
    network = Workdir(run).trained().network

    def tested(path):
        data = network.changed({"data.path": str(path)}, also=("data.",)).settings.data
        dataset = datasets.load_to_test(data, network.settings.data, network.training_classes)
        return set(dataset.splits["test"].classes)

    photos(tmp_path / "other/test", "b")
    assert len(tested(tmp_path / "other")) == len(tested(tmp_path / "other/test")) == 20
    (tmp_path / "other/test").rename(tmp_path / "other/train")
    stored.class_folders(tmp_path / "other/test", noise([f"c{n}" for n in range(20)], 3))
    own = dataclasses.replace(network.settings.data, labels="mine.csv", resplit=True)
    other = dataclasses.replace(own, path=str(tmp_path / "other"))
    assert len(datasets.load_to_test(other, own, ["a"]).splits["test"].classes) == 20
    moved = shutil.copytree(original / "photos", tmp_path / "moved")
    (moved / "a00/0.png").unlink()
    assert tested(moved) == tested(original / "photos")
    assert len(tested(moved)) == 5 and tested(moved).isdisjoint(network.training_classes)


def test_a_flaw_is_saved_shown_and_kept_from_published_figures(original, run, tmp_path):
    for name in Workdir(run).trained().about["training_classes"][:5]:
        shutil.copytree(original / "photos" / name, tmp_path / "seen" / name)
    (row,) = experiment.retest(run, {"data.path": str(tmp_path / "seen")})
    assert row["training_seed"] == 0 and row["ci95_images"] >= row["ci95"]
    sound, flawed = compare.of_runs([str(run)])
    assert published.is_standard(sound.row) and not published.is_standard(flawed.row)
    assert "- The run trained on 5 classes of these names" in formats.markdown(
        compare.tables([flawed])
    )


def test_leaks_between_splits_are_a_flaw_of_the_dataset(root):
    assert not stored.load(stored.split_folders(root)).flawed
    assert stored.load(root, "mini_imagenet").flawed
    shutil.copy(root / "train/n00000001/0.png", root / "test/n00000003/x.png")
    assert stored.load(root).flawed


def test_a_read_only_run_is_tested_and_left_alone(run, monkeypatch, capsys):
    before, access = contents(run), os.access
    monkeypatch.setattr(os, "access", lambda path, *a: str(path) != str(run) and access(path, *a))
    assert experiment.retest(run, {"eval.seed": 1})[0]["seed"] == 1
    assert "are not saved" in capsys.readouterr().out and contents(run) == before


def test_only_the_same_classes_inherit_the_global_classifier(original, tmp_path):
    source = Workdir(original / "run").trained()
    alike = stored.class_folders(tmp_path, noise([f"a{n:02d}" for n in range(20)], 5))
    for path, inherits in ((original / "photos", True), (alike, False)):
        settings = checks.settings(configured(str(path), seed=1))
        model, dataset = building.build(settings, 10), datasets.load(settings.data)
        weights = origins.initial_weights(settings, model, dataset, source)
        chex.assert_trees_all_equal(weights["encoder"], source.weights["encoder"])
        kernels = (own["classifier"]["params"]["kernel"] for own in (weights, source.weights))
        assert (next(kernels) == next(kernels)).all() == inherits


def test_a_run_outlives_its_source_but_not_its_replacement(original, run, tmp_path):
    def follow(source, workdir="follower", **options):
        options |= {"backbone.from_run": str(source), "data.split_seed": 1}
        return experiment.run(configured(str(original / "photos"), **options), tmp_path / workdir)

    rows = follow(run)
    assert any("Its backbone or a teacher trained on" in note for note in rows[0]["notes"])
    moved = run.rename(tmp_path / "moved")
    assert follow(run) == follow(moved) == rows
    with pytest.raises(UserError, match="holds no run"):
        follow(run, "new")
    experiment.run(configured(str(original / "photos"), seed=1), run)
    with pytest.raises(UserError, match="started from other weights"):
        follow(run)


@pytest.fixture
def write_head(tmp_path, monkeypatch):
    """Writes and imports a user's two modules, with one replacement in their text."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(old="", new=""):
        for name, text in {"helper": "def finish(x):\n    return x + 0\n", "mine": HEAD}.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    write()
    yield write
    for name in ("helper", "mine"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("SCALE *", "-SCALE *", True),
        ("2.0", "-20.0", True),
        ("x + 0", "-x", True),
        ("zeros(1)", "ones(1)", True),
        ('Scaled."""', 'Larger."""  # than before', False),
        ("int = 1", "int = 22", False),
    ],
)
def test_which_edits_change_a_part(write_head, old, new, counts):
    config = configured("", **{"head.name": "mine:Mine"})
    recorded = sources.of(config)
    write_head(old, new)
    assert sources.edited(recorded, config) == ["mine:Mine"] * counts


def test_an_edited_head_gives_no_old_figures_and_nan_gives_none(original, write_head, tmp_path):
    def run(name):
        config = configured(str(original / "photos"), **{"head.name": "mine:Mine"})
        return experiment.run(config, tmp_path / name)

    assert run("first") == run("first")
    write_head("x + 0", "x * float('nan')")
    with pytest.raises(UserError, match="the code of mine:Mine has changed"):
        run("first")
    with pytest.raises(UserError, match="Mine gave logits that are not numbers"):
        run("second")
    assert not (tmp_path / "second/results.json").exists()
