"""The code and the arithmetic of an accelerator, on a CPU."""

import json
import re
import types

import accelerators
import chex
import jax
import jax.numpy as jnp
import numpy as np
import on_devices
import pytest
from albums import SMALL, photo, photos, write_dinov2
from episodes import clustered
from helpers import FLOAT32, train_args
from on_devices import CASES, SPLIT

from fsl_jax import FewShotClassifier, heads
from fsl_jax.data.augment import CORRUPTIONS, Augment
from fsl_jax.data.feed import Feed
from fsl_jax.data.sampling import Task
from fsl_jax.evaluation import episodes
from fsl_jax.main import main
from fsl_jax.model.patches import patch_pyramid
from fsl_jax.ops.resample import enlarge, resize
from fsl_jax.runtime import devices, parallel, precision
from fsl_jax.training import step
from fsl_jax.types import Bound, Support
from fsl_jax.workdir import Workdir

KEY = jax.random.key(0)
RESAMPLING = {
    "enlarge": lambda image: enlarge(image, 50),
    "resize": lambda image: resize(image, 11),
    "patches": lambda image: patch_pyramid(image, KEY, (3, 2), 16),
    "crop": lambda image: Augment(min_area=0.3)(image, KEY, 20),
    "blur": lambda image: CORRUPTIONS["blur"](image, KEY),
}


def test_the_imitated_rounding_harms_what_is_not_protected():
    """Without this, the tests under it could not fail."""
    tokens, query, _ = clustered(0, 5, 5, 2, 1, 16)
    head = heads.build("logistic").bind({})

    def unprotected():
        call = jax.jit(lambda *episode: head(*head.prepare_episode(*episode)).logits)
        return call(Support.full(tokens), query)

    with accelerators.rounding():
        rounded = unprotected()
    assert np.abs(rounded - unprotected()).max() > 1e-2


@pytest.mark.parametrize("name", RESAMPLING)
def test_resampling_is_exact_under_rounding(name):
    image = photo(0, 0) + np.float32(0.3)
    with accelerators.rounding():
        rounded = jax.jit(lambda x: RESAMPLING[name](x))(image)
    np.testing.assert_allclose(rounded, jax.jit(RESAMPLING[name])(image), atol=1e-3)


def lowered_step(case, platform, overrides):
    objective, state = on_devices.set_up(case, overrides)
    batch = next(step.batches(objective, Feed(SPLIT.images, np.inf), state.key, 0))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (state, batch))
    exported = jax.export.export(jax.jit(step.make_step(objective)), platforms=[platform])(*shapes)
    return exported.mlir_module()


def products(module):
    return re.findall(r"hlo\.(?:convolution|dot_general).*", module)


@pytest.mark.parametrize(
    ("case", "platform"), list(zip(CASES, ["tpu", "cuda", "tpu", "cuda"], strict=True))
)
def test_a_step_for_an_accelerator_rounds_only_the_backbones_operands(case, platform):
    options = {"precision": "bfloat16", "backbone.remat": True, "pretrain.optimizer": "muon"}
    module = lowered_step(case, platform, options)
    assert "ui16" not in module  # the CPU's shifted copies
    fast = [line for line in products(module) if "HIGHEST" not in line]
    assert fast
    assert all("f32" not in line for line in fast)
    # The backbone's images have four axes, and Muon's stacks of matrices a batch axis.
    assert all(re.search(r"<(\d+x){4}bf16|batching_dims = \[0\] x", line) for line in fast)


def test_float32_means_float32_on_a_tpu_for_a_users_layers_too():
    module = lowered_step("can", "tpu", {"backbone.name": "own_parts:Net"})
    assert any("convolution" in line for line in products(module))
    assert all("HIGHEST" in line for line in products(module))


def test_the_classifier_is_exact_under_rounding(tmp_path):
    def probabilities():
        classifier = FewShotClassifier(write_dinov2(tmp_path), "logistic", SMALL | FLOAT32)
        return classifier.fit(*photos([3, 3, 3], noise=200)).predict_proba(photos([2, 2], 9)[0])

    with accelerators.rounding():
        rounded = probabilities()
    np.testing.assert_allclose(rounded, probabilities(), atol=1e-5)


def one_step(case, name):
    objective, start = on_devices.set_up(case, {"precision": name})
    batch = next(step.batches(objective, Feed(SPLIT.images, np.inf), start.key, 0))
    state = parallel.replicate(jax.tree.map(np.array, start))
    state, metrics = jax.device_get(step.make_step(objective)(state, batch))
    return metrics["loss"], jax.tree.map(np.subtract, state.weights, start.weights)


def test_an_accelerators_step_equals_a_cpus(monkeypatch):
    expected = one_step("can", "float32")
    fast = [one_step("can", "bfloat16")]
    accelerators.take_their_branches(monkeypatch)
    with accelerators.rounding():
        chex.assert_trees_all_close(one_step("can", "float32"), expected, rtol=1e-3, atol=1e-5)
        fast.append(one_step("can", "bfloat16"))
    exact = jax.flatten_util.ravel_pytree(expected[1]["encoder"]["params"])[0]
    for loss, change in fast:
        assert 0 < abs(loss / expected[0] - 1) < 0.02
        rounded = jax.flatten_util.ravel_pytree(change["encoder"]["params"])[0]
        assert np.corrcoef(rounded, exact)[0, 1] > 0.95


@pytest.mark.parametrize("self_training", [False, True])
def test_an_accelerators_batches_give_each_episode_the_same_accuracy(monkeypatch, self_training):
    objective, state = on_devices.set_up("ssformers")
    encoder = Bound(objective.model.encoder, state.weights["encoder"])
    head = Bound(objective.model.head, state.weights["head"])
    calls, size = [], episodes.grouping
    monkeypatch.setattr(episodes, "grouping", lambda *a: calls.append(size(*a)) or calls[-1])
    monkeypatch.setattr(episodes, "CPU_GROUP_BYTES", 2**15)
    monkeypatch.setattr(episodes, "CPU_CALL_BYTES", 2**19)
    monkeypatch.setattr(devices, "ACCELERATOR_WORKING_BYTES", 2**22)
    protocol = episodes.Protocol((Task(3, 2, 4),), episodes=307)

    expected = episodes.evaluate(encoder, [head], SPLIT, protocol, self_training)
    accelerators.take_their_branches(monkeypatch)
    with accelerators.rounding():
        found = episodes.evaluate(encoder, [head], SPLIT, protocol, self_training)
    assert calls[0] != calls[1]
    assert all(1 < size < 307 and 307 % size for size, _ in calls)  # the last call is not full
    assert expected.std() > 0
    # Sums in another order can tip a near tie. Episodes out of place would change most of them.
    assert (found != expected).sum() <= 2


@pytest.mark.slow
def test_a_whole_run_takes_an_accelerators_path(finished_run, monkeypatch, tmp_path):
    on_a_cpu = finished_run("ssformers")
    accelerators.take_their_branches(monkeypatch)
    assert main(train_args("ssformers", tmp_path)) == 0
    (row,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert row["precision"] == "bfloat16"
    curves = [Workdir(run).trained().about["curve"] for run in (tmp_path, on_a_cpu)]
    assert curves[0][-1]["loss"] == pytest.approx(curves[1][-1]["loss"], rel=0.02)


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [
        ("flags : avx2 avx512f avx512_bf16 vaes", jnp.bfloat16),
        ("flags : amx_tile amx_bf16", jnp.bfloat16),
        ("flags : avx2 avx512f f16c", jnp.float32),
        (None, jnp.float32),
    ],
)
def test_auto_on_a_cpu(flags, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "CPU_INFO", tmp_path / "cpuinfo")
    if flags:
        precision.CPU_INFO.write_text(flags)
    assert precision.compute_dtype("auto") == dtype
    assert precision.compute_dtype("float32") == jnp.float32


@pytest.mark.parametrize(
    ("capability", "faster"),
    [("7.5", False), ("8.0", True), ("12.0", True), ("gfx90a", True), (None, True)],
)
def test_auto_on_an_accelerator(capability, faster, monkeypatch):
    device = types.SimpleNamespace(**({"compute_capability": capability} if capability else {}))
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert precision.bfloat16_is_faster() == faster
