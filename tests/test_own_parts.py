"""A user's head, backbone, loss term, augmentation and option, through every command."""

import json
import sys

import jax
import numpy as np
import on_devices
import own_parts
import pytest
from albums import photos, write_dinov2
from helpers import PRETRAINING, ROOT, TINY, flags, reduced_run, train_args

from fsl_jax import FewShotClassifier, experiment
from fsl_jax.config import checks, loading, recipes
from fsl_jax.config.recipes import part
from fsl_jax.errors import UserError
from fsl_jax.main import main
from fsl_jax.model import building
from fsl_jax.workdir import Workdir

QUICK = TINY | {"pretrain.validations": 0, "train.validations": 0}
PRETRAIN_ONLY = QUICK | {"train.steps": 0}


def rows(run):
    return json.loads((run / "results.json").read_text())["results"]


def curve(run):
    return Workdir(run).trained().about["curve"][-1]


def config_file(folder, *lines, head="protonet"):
    source = ["from fsl_jax.config.recipes import part, recipe", "def get_config(spec=''):"]
    source += [f"    {line}" for line in (f"config = recipe({head!r}, spec)", *lines)]
    (folder / "mine.py").write_text("\n".join([*source, "    return config"]))
    return str(folder / "mine.py")


@pytest.mark.slow
def test_a_backbone_goes_through_training_eval_report_and_predict(tmp_path):
    run, options = tmp_path / "run", {"backbone.name": "own_parts:Net", "backbone.width": 6}
    assert main(train_args("can", run, options | {"backbone.kernel_size": 5})) == 0
    encoder = Workdir(run).trained().weights["encoder"]
    assert encoder["params"]["backbone"]["Conv_0"]["kernel"].shape == (5, 5, 3, 6)
    assert encoder["batch_stats"]["backbone"]["BatchNorm_0"]["mean"].all()
    (row,) = rows(run)
    assert (row["backbone"], row["precision"]) == ("own_parts:Net", "float32")

    assert main(["eval", f"--workdir={run}", "--config.eval.seed=0"]) == 0
    assert rows(run) == [row]
    assert main(["report", f"--workdir={run}"]) == 0
    assert (run / "figures/attention.png").exists()
    FewShotClassifier(run).fit(*photos([3, 3])).save(tmp_path / "saved.fsl")
    assert FewShotClassifier.load(tmp_path / "saved.fsl").score(*photos([3, 3])) == 1


@pytest.mark.parametrize("named_in", ["the file", "the command"])
def test_a_backbone_gets_the_pixels_that_it_asks_for(named_in, tmp_path):
    if named_in == "the file":
        config = loading.load(config_file(tmp_path, "config.backbone.name = 'own_parts:Pixels'"))
    else:
        config = loading.load("configs/protonet.py", {"backbone.name": "own_parts:Pixels"})
    config.features.kind = "map"
    encoder = building.build(checks.settings(config), 2).encoder
    tokens = encoder.apply({}, np.full((1, 32, 32, 3), 255, np.uint8))
    np.testing.assert_allclose(tokens, np.tile([2, 1, 0.5], (1, 12 * 12, 1)), rtol=1e-5)


def test_a_backbone_without_parameters_is_stored_and_opened(tmp_path):
    options = QUICK | {"backbone.name": "own_parts:Pixels", "train.steps": 0, "pretrain.steps": 0}
    assert main(train_args("protonet", tmp_path / "run", options)) == 0
    red, blue = np.uint8([200, 0, 0]) * np.ones((9, 9, 1), np.uint8), np.zeros((9, 9, 3), np.uint8)
    FewShotClassifier(tmp_path / "run").fit([red, blue], [0, 1]).save(tmp_path / "saved.fsl")
    assert FewShotClassifier.load(tmp_path / "saved.fsl").predict([blue, red]).tolist() == [1, 0]


def test_a_config_file_sets_a_backbones_fields(tmp_path):
    file = config_file(tmp_path, "config.backbone.update(name='own_parts:Net', width=5)")
    config = loading.load(file, {"backbone.kernel_size": "1"})
    backbone = building.build(checks.settings(config), 2).encoder.backbone
    assert (backbone.width, backbone.kernel_size) == (5, 1)
    assert "width" not in loading.load(file, {"backbone.name": "conv4"}).backbone


@pytest.mark.parametrize("name", ["resnet18", "wrn28_10"])
@pytest.mark.slow
def test_the_other_backbones_train(name, tmp_path):
    options = {"backbone.name": name, "pretrain.drop_rate": 0.1, "backbone.remat": True}
    assert main(train_args("protonet", tmp_path, PRETRAIN_ONLY | options)) == 0
    trained = Workdir(tmp_path).trained().weights["encoder"]["params"]
    biases = [x for path, x in jax.tree.leaves_with_path(trained) if path[-1].key == "bias"]
    assert len(biases) > 16
    assert all(bias.any() for bias in biases)  # each started at zero, so a gradient has reached it


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pretrain.joint_weight": 1, "pretrain.rotation_weight": 1}, "rotation_weight=0"),
        ({"backbone.name": "nowhere:Net"}, "Is it on PYTHONPATH?"),
        ({"backbone.name": "own_parts:Nett"}, "Did you mean Net?"),
        ({"backbone.name": "own_parts:blank"}, "not a subclass of flax"),
        ({"backbone.name": "own_parts:Clashing"}, "Rename that field"),
        ({"backbone.name": "own_parts:Untyped"}, "Write `preprocessing: Preprocessing = ...`"),
        ({"backbone.name": "own_parts:OneArgument"}, "training=None"),
        ({"head.name": "own_parts:Unnamed", "head.hidden": 8}, "`prepare` and `loss` each have"),
        ({"backbone.name": "own_parts:Flat"}, "must return a map"),
        ({"backbone.name": "own_parts:Net", "backbone.pools": 4}, "Raise features.size"),
        ({"backbone.name": "own_parts:Net", "backbone.widht": 4}, "Did you mean backbone.width?"),
        ({"pretrain.terms.a.name": "own_parts:Noise"}, "not a subclass of fsl_jax"),
        ({"pretrain.terms.a.name": "mixup"}, "module:Name"),
        ({"pretrain.terms.head.name": "own_parts:Mixed"}, "is taken"),
        ({"pretrain.terms.a.name": "own_parts:Contrast"}, "--config.pretrain.average=0.99"),
        ({"pretrain.terms.a.name": "own_parts:Mixed", "pretrain.terms.a.weight": -1}, "from 0"),
        ({"train.terms.a.name": "own_parts:Distil", "train.terms.a.teacher": "x"}, "holds no run"),
        ({"pretrain.global_weight": 0}, "has a weight of 0"),
    ],
)
def test_a_mistake_in_a_part_is_named_before_anything_is_written(options, cause, tmp_path, capsys):
    assert main(train_args("protonet", tmp_path / "run", options)) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("term", "cause"), [("Misshapen", "one for each of the 16 images"), ("Distil", "a.teacher")]
)
def test_a_term_that_cannot_work_says_why(term, cause, tmp_path, capsys):
    assert (
        main(train_args("protonet", tmp_path, {"pretrain.terms.a.name": f"own_parts:{term}"})) == 1
    )
    assert cause in capsys.readouterr().err


def test_a_head_with_flaxs_layers_trains_and_gets_positions(tmp_path):
    def trained(rate):
        options = {"head.name": "own_parts:Dropping", "head.scale": 2.5, "head.rate": rate}
        run = tmp_path / str(rate)
        assert main(train_args("protonet", run, QUICK | options | {"pretrain.steps": 0})) == 0
        assert (rows(run)[0]["head"]["scale"], rows(run)[0]["features"]["kind"]) == (2.5, "map")
        return Workdir(run).trained().weights["head"]

    dropped, whole = trained(0.5), trained(0.0)
    assert dropped["batch_stats"]["BatchNorm_0"]["mean"].any()
    assert (
        dropped["params"]["BatchNorm_0"]["bias"] != whole["params"]["BatchNorm_0"]["bias"]
    ).any()


def test_an_options_name_does_not_decide_its_range():
    config = recipes.recipe("own_parts:Spread")
    loading.override(config, {"head.kernel_size": "1", "head.scale": "-0.5"})
    assert checks.settings(config).head.options == {"kernel_size": 1, "scale": -0.5}


@pytest.mark.slow
def test_pretrained_trains_just_the_heads_that_have_parameters(tmp_path):
    def steps(method, overrides=None):
        return loading.load(f"configs/{method}.py:folder,pretrained", overrides).train.steps

    trains = {file.stem for file in (ROOT / "configs").glob("*.py") if steps(file.stem)}
    assert trains >= {"ssformers", "can", "feat", "relation", "frn", "renet", "leo"}
    assert not trains & {"protonet", "ridge", "dn4", "dsn", "tim", "fine_tuning"}
    assert steps("protonet", {"head.name": "own_parts:Spread"}) == 300
    assert steps("can", {"head.name": "ridge"}) == 0
    assert steps("ridge", {"head.name": "own_parts:Auxiliary"}) == 0
    assert steps("ridge", {"head.name": "own_parts:Auxiliary", "head.hidden": 4}) == 300
    assert steps("ssformers", {"head.attention": False}) == 0
    assert steps("ssformers", {"train.steps": 0}) == 0

    options = {"backbone.name": str(write_dinov2(tmp_path / "weights")), "features.size": 14}
    options |= {"eval.episodes": 20, "eval.images_per_class": 20, "train.validations": 0}
    file = config_file(tmp_path, head="own_parts:Spread")
    experiment.run(loading.load(f"{file}:glyphs,pretrained", options), tmp_path / "run")
    _, weights, about = Workdir(tmp_path / "run").trained()
    assert about["step"] == 300
    assert np.ptp(weights["head"]["params"]["gain"]) > 0
    assert FewShotClassifier(tmp_path / "run").fit(*photos([2, 3])).score(*photos([2, 3])) == 1


@pytest.mark.parametrize("stage", ["pretrain", "train"])
@pytest.mark.slow
def test_a_term_owns_parameters_sees_two_views_and_reads_a_teacher(stage, tmp_path, monkeypatch):
    def trained(name, rate):
        config = loading.load("configs/can.py", QUICK | {"pretrain.steps": 0, "train.steps": 0})
        config[stage].update(steps=10, average=0.5, learning_rate=rate)
        config[stage].terms.contrast = part("own_parts:Contrast", weight=2)
        experiment.run(config, tmp_path / name)
        return Workdir(tmp_path / name).trained().weights["contrast"]["params"]["Dense_0"]

    assert not trained("still", 0.0)["bias"].any()
    assert trained("run", 0.01)["bias"].all()
    point = curve(tmp_path / "run")
    others = point["global_loss"] + 0.5 * point.get("metric_loss", 0)
    assert point["loss"] == pytest.approx(others + 2 * point["contrast_loss"], rel=1e-5)
    assert 0 < point["matched"] < 100

    monkeypatch.setitem(sys.modules, "own_parts", None)  # a finished run needs no term's file
    assert main(["report", f"--workdir={tmp_path / 'run'}"]) == 0


@pytest.mark.slow
def test_a_term_may_differentiate_the_backbone_and_keep_state(tmp_path):
    options = {"pretrain.steps": 0, "train.average": 0.5, "features.kind": "pyramid"}
    options |= {"train.terms.attack.name": "own_parts:Adversarial"}
    options |= {"head.name": "own_parts:Auxiliary", "head.hidden": 3}
    assert main(train_args("protonet", tmp_path, QUICK | options)) == 0
    weights = Workdir(tmp_path).trained().weights
    assert weights["attack"]["batch_stats"]["calls"].dtype == np.int32
    assert weights["attack"]["batch_stats"]["calls"] > 0
    assert weights["attack"]["batch_stats"]["BatchNorm_0"]["mean"].any()
    assert weights["head"]["params"]["Dense_0"]["bias"].all()


@pytest.mark.slow
def test_a_finished_run_teaches_without_labels(optimised, pretrained, tmp_path):
    term = {"name": "own_parts:Distil", "teacher": pretrained}
    options = {f"pretrain.terms.distil.{key}": value for key, value in term.items()}
    options |= {"pretrain.global_weight": 0, "seed": 1, "backbone.widths": "16,32,32,24"}
    assert reduced_run("protonet", tmp_path, PRETRAINING | options) > 50  # chance is 20
    assert main(["report", f"--workdir={tmp_path}"]) == 0  # from a curve without accuracy


def test_views_differ_and_unlabelled_images_have_no_label():
    semi = {"data.labeled_fraction": 0.5, "train.unlabeled": 1, "train.augment.min_area": 0.2}
    objective, state = on_devices.set_up("ssformers", semi)
    objective = type(objective)(objective.model, objective.options, objective.split, 0.5)
    drawn, labels = next(objective.draw(state.key, 0))

    @jax.jit
    def seen(stored, labels):
        batch = objective.batch(state.weights, stored, labels, state.key, 0, ())
        return batch.labels, [batch.view(n) for n in (0, 1, 1, 2)]

    classes, (first, second, again, third) = seen(objective.split.images[drawn], labels)
    assert classes.tolist() == [*objective.split.labels[drawn[:10]], *[-1] * 5]
    assert (second == again).all()
    assert (first != second).any() and (second != third).any()


@pytest.mark.slow
def test_an_augmentation_and_an_option_of_ones_own(tmp_path, capsys):
    file = config_file(
        tmp_path,
        "config.own.spread = 5.0",
        "config.own.sizes = (1, 2)",
        "config.pretrain.augmentations.noise = part('own_parts:Noise')",
        "config.pretrain.augmentations.noise.spread = config.own.get_oneway_ref('spread')",
    )

    def run(name, options):
        words = [f"--config={file}", f"--workdir={tmp_path / name}"]
        return main([*words, *flags(PRETRAIN_ONLY | options)])

    assert run("loud", {"own.spread": 500}) == run("quiet", {}) == 0
    stored = Workdir(tmp_path / "loud").trained().config
    assert (stored.pretrain.augmentations.noise.spread, stored.own.sizes) == (500, (1, 2))
    assert curve(tmp_path / "loud")["loss"] != curve(tmp_path / "quiet")["loss"]
    assert run("loud", {"own.spread": 500}) == 0
    assert run("loud", {}) == 1
    assert "own.spread is 500.0 there and 5.0 here" in capsys.readouterr().err


def test_a_plain_function_augments_and_a_run_without_it_is_another(tmp_path, capsys):
    options = PRETRAIN_ONLY | {"pretrain.augmentations.a.name": f"{own_parts.__name__}:blank"}
    assert main(train_args("protonet", tmp_path, options)) == 0
    statistics = Workdir(tmp_path).trained().weights["encoder"]["batch_stats"]["backbone"]
    means = statistics["block1"]["bn"]["mean"]
    assert main(train_args("protonet", tmp_path, PRETRAIN_ONLY)) == 1
    assert "own_parts:blank' there and None here" in capsys.readouterr().err
    assert main(train_args("protonet", tmp_path / ".plain", PRETRAIN_ONLY)) == 0
    plain = Workdir(tmp_path / ".plain").trained().weights["encoder"]["batch_stats"]["backbone"]
    assert np.abs(means - plain["block1"]["bn"]["mean"]).max() > 0.05


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("config.train.learning_rat = 1.0", "Did you mean learning_rate"),
        ("config.alpha = 1.0", "go under `own`"),
        ("config.head.scael = 1.0", "Did you mean scale"),
        ("config.pretrain.terms.a = 'own_parts:Mixed'", r'part\("module:Name"\)'),
        ("config.pretrain.terms.a = part('own_parts:Mixed', wieght=1)", "Did you mean weight"),
    ],
)
def test_a_slip_in_a_config_file_is_not_taken_for_an_option(line, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        checks.settings(loading.load(config_file(tmp_path, line)))
