"""PyTorch checkpoints give what PyTorch computes from them."""

import os
from importlib import import_module

import chex
import jax
import numpy as np
import pytest
from helpers import FLOAT32, ROOT, flags

from fsl_jax import experiment, heads
from fsl_jax.backbones import torch_files
from fsl_jax.config import checks, loading
from fsl_jax.errors import UserError
from fsl_jax.main import main
from fsl_jax.model import building
from fsl_jax.types import Support
from fsl_jax.workdir import Workdir

torch = pytest.importorskip("torch")
saved = import_module("torch_networks").saved

IMAGENET = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
MINI = [120.39586422, 115.59361427, 104.54012653], [70.68188272, 68.27635443, 72.54505529]
OTHER = [125.3, 123.0, 113.9], [63.0, 62.1, 66.7]
FORMS = {  # the pixels' mean and deviation, and the side before a crop to 84
    "ssformers": (OTHER, 84),
    "ssformers conv": (OTHER, 84),
    "ssformers bare": (OTHER, 84),
    "can": (IMAGENET, 84),
    "rfs": (MINI, 84),
    "rfs conv": (MINI, 84),
    "feat": (MINI, 92),
    "feat conv": (IMAGENET, 92),
    "deepemd": (OTHER, 92),
}
OLD = ("can", "rfs")  # saved in the format of PyTorch before 1.6
QUICK = FLOAT32 | {"pretrain.steps": 0, "train.steps": 0, "eval.episodes": 4, "eval.shots": 1}
QUICK |= {"eval.queries": 1, "eval.images_per_class": 2, "train.validations": 0}


@pytest.mark.parametrize("form", FORMS)
def test_the_features_are_pytorchs(form, tmp_path):
    (backbone, content), ((mean, std), side) = saved(form), FORMS[form]
    torch.save(content, file := tmp_path / "a.pth", _use_new_zipfile_serialization=form not in OLD)
    config = loading.load(
        "configs/protonet.py:mini_imagenet", FLOAT32 | {"backbone.from_run": file}
    )
    assert config.data.image_size == side
    images = np.random.default_rng(0).integers(0, 256, (2, side, side, 3), np.uint8)
    x = (images[:, 4:-4, 4:-4] if side == 92 else images) - np.array(mean)
    with torch.no_grad():
        maps = backbone(torch.tensor(x / std).float().permute(0, 3, 1, 2)).flatten(2).numpy()
    encoder = building.build(checks.settings(config), 1).encoder
    found = jax.jit(encoder.apply)(loading.from_torch(config).encoder, images)[:, 0]
    np.testing.assert_allclose(
        found, maps.max(2) if form == "feat conv" else maps.mean(2), atol=1e-5
    )


def test_the_heads_give_their_authors_logits():
    def tensor(x):
        return x.T[:, :, None, None] if x.ndim == 2 else x

    theirs = np.load(ROOT / "tests/reference/ssformers_multi_shot.npz")
    state = {
        f"query.{name}_head.weight": tensor(theirs[f"w_{name}"])
        for name in ("query", "key", "value")
    }
    cases = [("ssformers", state, theirs["support"], theirs["query"], theirs["mutual/logits"])]
    theirs = np.load(ROOT / "tests/reference/can_inference.npz")
    names = {
        "conv1.conv.weight": "w1",
        "conv1.conv.bias": "b1",
        "conv2.weight": "w2",
        "conv2.bias": "b2",
    }
    names |= {"conv1.bn.weight": "bn_scale", "conv1.bn.bias": "bn_bias"}
    names |= {"conv1.bn.running_mean": "bn_mean", "conv1.bn.running_var": "bn_var"}
    state = {f"cam.{key}": tensor(theirs[name]) for key, name in names.items()}
    maps = (x.reshape(*x.shape[:-3], 36, -1) for x in (theirs["support"], theirs["query"]))
    for name, own, support, query, expected in [*cases, ("can", state, *maps, theirs["logits"])]:
        options, variables = heads.find(name).from_torch(own)
        width = {"key_width": options["head.key_width"]} if options else {}
        head = heads.build(name, **width).bind(variables)
        found = jax.jit(lambda *x, head=head: heads.score(head, *x).logits)(
            Support.full(support), query
        )
        np.testing.assert_allclose(found, expected, atol=1e-4)
        assert not own


def test_a_run_tests_a_file_and_outlives_it(tmp_path):
    torch.save(saved("can")[1], file := tmp_path / "best_model.pth.tar")
    options = QUICK | {"backbone.from_run": file}
    config = loading.load("configs/can.py", options)
    (row,) = experiment.run(config, tmp_path / "run")
    assert any("not used: clasifier.bias, clasifier.weight." in note for note in row["notes"])
    weights, imported = Workdir(tmp_path / "run").trained().weights, loading.from_torch(config)
    chex.assert_trees_all_equal(
        (weights["encoder"], weights["head"]), (imported.encoder, imported.head)
    )

    file.unlink()
    (again,) = experiment.run(loading.load("configs/can.py", options), tmp_path / "run")
    assert (again["accuracy"], again["notes"]) == (row["accuracy"], row["notes"])


def test_training_goes_on_from_a_file_and_hands_its_preprocessing_on(tmp_path):
    torch.save(saved("feat conv")[1], file := tmp_path / "max_acc.pth")
    options = QUICK | {
        "backbone.from_run": file,
        "train.steps": 1,
        "train.queries": 1,
        "features.size": 16,
    }
    experiment.run(loading.load("configs/protonet.py", options), tmp_path / "a")
    experiment.run(
        loading.load("configs/ridge.py", QUICK | {"backbone.from_run": tmp_path / "a"}),
        tmp_path / "b",
    )
    first, second = (Workdir(tmp_path / name).trained().config for name in "ab")
    assert (second.backbone.name, second.backbone.crop, second.features.size) == (
        "conv4_max",
        84 / 92,
        16,
    )
    own = loading.load(
        "configs/ridge.py", {"backbone.from_run": tmp_path / "a", "features.size": 32}
    )
    assert (own.backbone.name, own.features.size) == ("conv4_max", 32)
    assert first.backbone.mean == second.backbone.mean == torch_files.IMAGENET[0]


class Harmful:
    def __reduce__(self):
        return os.mkdir, ("made",)


def without(content, key):
    return {"params": {name: value for name, value in content["params"].items() if name != key}}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: saved("deepemd parallel")[1], "backbone.saved_by to feat or deepemd"),
        (lambda: {"model": Harmful()}, "only weights are read"),
        (lambda: {"fc.weight": torch.ones(2)}, "holds no ResNet-12 or Conv-64F"),
        (
            lambda: without(saved("deepemd")[1], "layer2.0.bn1.running_var"),
            "lacks batch_stats.backbone.block2.bn1.var",
        ),
        (
            lambda: {
                "params": saved("deepemd")[1]["params"] | {"layer3.1.conv1.weight": torch.ones(2)}
            },
            "layer3.1.conv1",
        ),
        (lambda: b"PK\x03\x04 and no more", "not a whole PyTorch file"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused(content, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    value, file = content(), tmp_path / "a.pth"
    file.write_bytes(value) if isinstance(value, bytes) else torch.save(value, file)
    assert main(["--config=configs/protonet.py", *flags(QUICK | {"backbone.from_run": file})]) == 1
    assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize(
    ("extra", "keep", "cause"),
    [({"run": print}, None, "holds a .*print"), ({}, -9, "not a whole PyTorch file")],
)
def test_an_old_file_with_code_or_without_its_end_is_refused(extra, keep, cause, tmp_path):
    torch.save(
        saved("can")[1] | extra, file := tmp_path / "a.pth", _use_new_zipfile_serialization=False
    )
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(UserError, match=cause):
        loading.load("configs/protonet.py", {"backbone.from_run": file})


def test_the_user_can_say_whose_file_it_is(tmp_path):
    torch.save(saved("deepemd parallel")[1], file := tmp_path / "a.pth")
    options = {"backbone.from_run": file, "backbone.saved_by": "deepemd"}
    config = loading.load("configs/deepemd.py:cifar_fs", options)
    assert (config.backbone.std, config.features.size) == ((0.2009, 0.1984, 0.2023), 84)
