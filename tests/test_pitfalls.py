"""Commands that look right, and would give a misleading result or a round of errors."""

import json
import shutil
from collections.abc import Callable

import flax.linen as nn
import numpy as np
import pytest
from helpers import TINY, flags, train_args
from PIL import Image

from fsl_jax import heads
from fsl_jax.config import checks, loading, recipes
from fsl_jax.data import datasets
from fsl_jax.errors import UserError
from fsl_jax.experiment.sizes import check_sizes
from fsl_jax.heads.protonet import ProtoNet
from fsl_jax.main import main
from fsl_jax.workdir import Workdir

UNTRAINED = {"pretrain.steps": "0", "train.steps": "0"}


@pytest.fixture
def photos(tmp_path):
    """7 classes of 5 images."""
    rng = np.random.default_rng(0)
    for name in "abcdefg":
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for i in range(5):
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(folder / f"{i}.png")
    return tmp_path / "photos"


@pytest.mark.parametrize(
    ("option", "spec"),
    [({"data.name": "cifar_fs"}, "cifar_fs,small"), ({"recipe": "paper"}, "glyphs,paper")],
)
def test_the_demonstration_cannot_be_relabelled(option, spec):
    with pytest.raises(UserError, match=f"--config=configs/can.py:{spec}$"):
        loading.load("configs/can.py", option)
    assert loading.load("configs/can.py", {"recipe": "mine"}).recipe == "mine"


def test_small_data_gets_one_cure_for_all_its_splits(photos):
    config = loading.load("configs/ssformers.py:folder", {"data.path": str(photos)})
    dataset = datasets.load(config.data)
    with pytest.raises(UserError, match=r"(?s)test split has 2.*need 20 images.*train") as error:
        check_sizes(config, dataset)
    words = str(error.value).rstrip(".").split("--config.")[1:]
    loading.override(config, dict(word.split("=") for word in words))
    check_sizes(config, dataset)
    assert (config.eval.ways, config.train.ways) == (2, 3)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("ssformers.py:fc100", ""),
        ("can.py:tiered_imagenet", ""),
        ("feat.py:cifar_fs,small", ""),
        ("can.py:cifar_fs", "recipe for miniImageNet"),
        ("ssformers.py:cub", "recipe for miniImageNet"),
        ("feat.py:mini_imagenet", "does not reproduce feat's"),
    ],
)
def test_a_borrowed_paper_recipe_has_a_caveat(spec, words):
    caveat = recipes.caveat(checks.settings(loading.load(f"configs/{spec}")))
    assert words in caveat if words else not caveat


def test_a_head_that_trains_over_a_random_backbone_says_so(tmp_path, capsys):
    options = {"pretrain.steps": 0, "train.backbone_rate": 0, "train.validations": 0}
    assert main(train_args("ssformers", tmp_path, options)) == 0
    assert "keeps its random weights" in capsys.readouterr().out


def test_a_run_that_trains_nothing_says_so(tmp_path, capsys):
    assert main(train_args("protonet:glyphs,paper_conv", tmp_path, UNTRAINED)) == 0
    assert "keeps its random weights" in capsys.readouterr().out
    (row,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert "does not reproduce" in row["caveat"]


def test_a_backbone_that_saw_the_test_classes_is_named(photos, tmp_path, capsys):
    options = UNTRAINED | {"data.path": photos, "eval.ways": 2}
    assert main(train_args("protonet:folder", tmp_path / "a", options)) == 0
    options |= {"backbone.from_run": tmp_path / "a"}
    assert main(train_args("protonet:folder", tmp_path / "b", options)) == 0
    assert "teacher trained" not in capsys.readouterr().out
    options |= {"data.split_seed": 1, "backbone.pools": 2}
    assert main(train_args("protonet:folder", tmp_path / "c", options)) == 0
    said = capsys.readouterr().out
    assert "backbone or a teacher trained on" in said
    assert "backbone.pools=1, not 2" in said
    options |= {"pretrain.steps": 1, "pretrain.validations": 0}
    options |= {"pretrain.terms.a.name": "own_parts:Contrast"}
    options |= {"pretrain.terms.a.teacher": options.pop("backbone.from_run")}
    assert main(train_args("protonet:folder", tmp_path / "d", options)) == 0
    assert "a teacher trained on" in capsys.readouterr().out


def test_other_data_is_stored_as_the_runs_recipe_would(finished_run):
    trained = Workdir(finished_run("protonet")).trained()
    trained.config.recipe = "pretrained"
    other = trained.network.changed({"data.name": "folder"}, also=("data.",))
    assert (other.settings.data.name, other.settings.data.image_size) == ("folder", 224)


def test_a_sweep_does_not_mix_two_pretrainings(tmp_path, capsys):
    options = TINY | {"pretrain.steps": "1", "train.steps": "0", "pretrain.validations": "0"}
    sweep = ["sweep", "methods", f"--workdir={tmp_path}", "--dataset=glyphs", *flags(options)]
    assert main([*sweep, "--rows=protonet"]) == 0
    shutil.rmtree(tmp_path / "glyphs-small" / "pretrain")
    assert main([*sweep, "--rows=pretrain", "--config.pretrain.steps=2"]) == 1
    assert "started from it: protonet" in capsys.readouterr().err


class Unusual(ProtoNet):
    margin: float = -1.0
    activation: Callable = nn.relu
    limit: int | None = None


class Incomplete(heads.Head):
    width: int


def test_a_users_head_may_have_any_fields():
    config = recipes.recipe(f"{__name__}:Unusual")
    checks.settings(config)
    stored = loading.from_stored(json.loads(json.dumps(config.to_dict())))
    assert heads.build(**stored.head.to_dict()) == Unusual()
    with pytest.raises(UserError, match="none for width"):
        recipes.recipe(f"{__name__}:Incomplete")
