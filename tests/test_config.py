import json
import re

import jax
import numpy as np
import pytest
from helpers import ROOT

from fsl_jax.config import checks, loading
from fsl_jax.config.defaults import defaults
from fsl_jax.config.recipes import RECIPES
from fsl_jax.config.settings import stages
from fsl_jax.data.feed import Feed
from fsl_jax.data.settings import DATASETS, FEATURES
from fsl_jax.data.table import Dataset, Split
from fsl_jax.experiment.origins import random_weights
from fsl_jax.experiment.stages import make_stage
from fsl_jax.model import building
from fsl_jax.runtime import parallel
from fsl_jax.training import optimizers, step


@pytest.mark.parametrize("file", loading.shipped())
def test_every_config_builds_and_survives_json(file):
    # What differs between datasets is in the shared recipes, which the papers' configs cover.
    for dataset in DATASETS if re.search("/(ssformers|can).py", file) else ("glyphs", "folder"):
        for recipe in RECIPES:
            if recipe == "paper_semi" and not re.search("ssformers|protonet|kmeans|dsn", file):
                continue
            if FEATURES in (dataset, recipe):  # its shape comes from a file: see test_features.py
                continue
            config = loading.load(f"{file}:{dataset},{recipe}")
            if recipe == "pretrained":  # as a stored run has it, so that the hub is not asked
                config.backbone.architecture = '{"name": "dinov2"}'
            model = building.build(checks.settings(config), 10)
            stored = loading.from_stored(json.loads(json.dumps(config.to_dict())))
            assert stored.to_dict() == config.to_dict(), (dataset, recipe)
            assert building.build(checks.settings(stored), 10) == model, (dataset, recipe)


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("eval.shots", "5", (5,)),
        ("eval.shots", "1,10", (1, 10)),
        ("eval.shots", "(1, 10)", (1, 10)),
        ("eval.shots", "[1,10]", (1, 10)),
        ("eval.episodes", "1e3", 1000),
        ("train.learning_rate", "1", 1.0),
        ("backbone.remat", "true", True),
        ("backbone.remat", "False", False),
        ("data.path", "2024", "2024"),
    ],
)
def test_overrides_as_typed(name, typed, value):
    loaded = loading.flatten(loading.load("configs/can.py", {name: typed}))[name]
    assert (loaded, type(loaded)) == (value, type(value))


def test_a_paper_run_follows_its_shots():
    for shots, queries in ((1, 6), (5, 4)):
        config = loading.load("configs/ssformers.py:cifar_fs", {"train.shots": shots})
        assert (config.recipe, config.eval.shots, config.train.queries) == (
            "paper",
            (shots,),
            queries,
        )


def test_a_schedule_keeps_its_shape_at_any_length():
    for steps in (800, 12_000):
        stage = loading.load("configs/can.py:mini_imagenet", {"train.steps": steps}).train
        rates = [optimizers.learning_rate(stage)(steps * epoch // 80) for epoch in (0, 59, 60, 70)]
        np.testing.assert_allclose(rates, [0.1, 0.1, 0.006, 0.0012], rtol=1e-5)


def test_the_linear_schedule_rises_and_then_falls_to_zero():
    stage = loading.load("configs/can.py:fc100,strong", {"pretrain.steps": 1000}).pretrain
    rates = [optimizers.learning_rate(stage)(step) / 0.004 for step in (14, 30, 515, 1000)]
    np.testing.assert_allclose(rates, [0.5, 1, 0.5, 0], atol=1e-5)


def test_every_option_is_documented():
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("configuration.md", "heads.md"))
    documented = set(re.findall(r"`([\w.]+)`", pages))
    for name in loading.flatten(defaults("ssformers")) | loading.flatten(defaults("can")):
        assert {name, re.sub(r"^(pre)?train\.", "", name)} & documented, name


def noise(size):
    rng, classes = np.random.default_rng(0), tuple("abcde")
    images = rng.integers(0, 256, (5 * 24, size, size, 3), np.uint8)
    splits = {name: Split(name, images, classes, np.full(5, 24)) for name in ("train", "val")}
    return Dataset("noise", splits, "")


@pytest.mark.parametrize(
    "spec",
    [
        "ssformers.py:cifar_fs,paper",
        "ssformers.py:mini_imagenet,paper_conv",
        "ssformers.py:cifar_fs,strong",
        "can.py:mini_imagenet,fast",
        "can.py:tiered_imagenet,paper",
        "protonet.py:fc100,paper",
    ],
)
@pytest.mark.slow
def test_a_recipe_takes_a_step(spec):
    """Narrower and on fewer images than the real thing, which needs an accelerator."""
    smaller = {"backbone.widths": (4, 4, 4, 4), "pretrain.batch": 4, "train.ways": 2}
    # Without weight decay, only a gradient can move a parameter.
    smaller |= {"train.queries": 1, "train.weight_decay": 0, "pretrain.weight_decay": 0}
    config = loading.load(f"configs/{spec}", smaller)
    dataset = noise(config.data.image_size)
    model, images = (
        building.build(checks.settings(config), 5),
        Feed(dataset.splits["train"].images, 1e9),
    )
    weights = random_weights(checks.settings(config), model)
    for name in stages(config):
        if name == "pretrain" and spec.startswith("protonet"):
            continue  # it is SSFormers'
        stage = make_stage(name, checks.settings(config), model, dataset)
        start = step.initial_state(stage.objective, weights, stage.key)
        state = parallel.replicate(jax.tree.map(np.array, start))
        batch = next(step.batches(stage.objective, images, stage.key, 0))
        state, metrics = jax.device_get(step.make_step(stage.objective)(state, batch))
        assert np.isfinite(metrics["loss"])
        for part in stage.objective.parts:
            before, after = (
                jax.tree.leaves(own.weights.get(part, {}).get("params")) for own in (start, state)
            )
            assert all(np.isfinite(leaf).all() for leaf in after)
            assert not before or any((a != b).any() for a, b in zip(before, after, strict=True))
