"""Our modules against what the authors' PyTorch models compute from the same inputs and weights."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

from fsl_jax.backbones import BACKBONES
from fsl_jax.config import checks, loading
from fsl_jax.evaluation import inference
from fsl_jax.heads.base import prepared
from fsl_jax.heads.can import CAN
from fsl_jax.heads.ssformers import SSFormers, mutual_recruits
from fsl_jax.model.building import GlobalClassifier, Model
from fsl_jax.model.patches import PATCH_RATIO, patch_edges, patch_pyramid
from fsl_jax.training.batch import EpisodeBatch, Share
from fsl_jax.training.objectives import Episodic
from fsl_jax.types import Bound, Support, Training


@pytest.fixture(autouse=True)
def highest_precision():
    with jax.default_matmul_precision("highest"):
        yield


def reference(name):
    return dict(np.load(Path(__file__).parent / "reference" / f"{name}.npz"))


def assert_close(actual, expected, tolerance=2e-5):
    """Relative to the largest expected value, so that small gradients are checked too."""
    assert np.shape(actual) == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("rule", ["mutual", "best_claim"])
@pytest.mark.parametrize("name", ["ssformers_one_shot", "ssformers_multi_shot"])
def test_ssformers(name, rule):
    ref = reference(name)
    head = SSFormers(key_width=ref["w_key"].shape[1], mask_rule=rule)

    def loss(params, query):
        bound = head.bind({"params": params})
        episode = bound.prepare_episode(Support.full(ref["support"]), query)
        return bound.loss(*episode, ref["labels"], Training(jax.random.key(0)))

    params = {name: ref[name] for name in ("w_query", "w_key", "w_value")}
    (value, scores), (grad_params, grad_query) = jax.jit(
        jax.value_and_grad(loss, (0, 1), has_aux=True)
    )(params, ref["query"])
    np.testing.assert_array_equal(scores.extras["kept"], ref[f"{rule}/mask"])
    assert_close(scores.logits, ref[f"{rule}/logits"])
    assert_close(value, ref[f"{rule}/loss"])
    assert_close(grad_query, ref[f"{rule}/grad_query"], 1e-4)
    assert_close(grad_params["w_key"], ref[f"{rule}/grad_w_key"], 1e-4)


def test_ssformers_recruits():
    ref = reference("ssformers_semi")
    support, unlabeled = Support.full(ref["support"]), ref["unlabeled"]
    recruits, joined = jax.device_get(jax.jit(mutual_recruits)(support, unlabeled))
    owner = np.full(ref["owner"].size, -1)
    owner[recruits[joined]] = np.nonzero(joined)[0]
    np.testing.assert_array_equal(owner.reshape(ref["owner"].shape), ref["owner"])

    tokens, mask = jax.device_get(SSFormers().recruit(support, unlabeled))
    shots = ref["support"].shape[1]
    for n in range(len(tokens)):
        grown = tokens[n, shots:][mask[n, shots:]]
        assert sorted(map(tuple, grown)) == sorted(map(tuple, unlabeled[ref["owner"] == n]))


def can_and_variables(ref):
    params = {
        "w1": {"kernel": ref["w1"], "bias": ref["b1"]},
        "bn": {"scale": ref["bn_scale"], "bias": ref["bn_bias"]},
        "w2": {"kernel": ref["w2"], "bias": ref["b2"]},
    }
    statistics = {"bn": {"mean": ref["bn_mean"], "var": ref["bn_var"]}}
    positions, hidden = ref["w1"].shape
    variables = {"params": {"fuse": params}, "batch_stats": {"fuse": statistics}}
    return CAN(reduction=positions // hidden), variables


def as_tokens(maps):
    return maps.reshape(*maps.shape[:-3], -1, maps.shape[-1])


@pytest.mark.parametrize("output", ["logits", "transductive_logits"])
def test_can_inference(output):
    ref = reference("can_inference")
    head = Bound(*can_and_variables(ref))
    bound = head.module.bind(head.variables)

    @jax.jit
    def score(support, query):
        episode = prepared(bound, support), bound.prepare(query)
        return inference.score(head, *episode, output != "logits")

    scores = score(Support.full(as_tokens(ref["support"])), as_tokens(ref["query"]))
    assert_close(scores.logits, ref[output])


def test_can_training():
    ref = reference("can_training")
    head, variables = can_and_variables(ref)
    support, labels = as_tokens(ref["support"]), ref["labels"]
    episodes, ways, shots = support.shape[:3]
    sizes = {"train.ways": ways, "train.shots": shots, "train.queries": labels.shape[1] // ways}
    options = checks.settings(loading.load("configs/can.py:mini_imagenet", sizes)).train
    model = Model(None, head, GlobalClassifier(len(ref["b_global"])))
    objective = Episodic(model, options, None)
    classifier = {"params": {"kernel": ref["w_global"], "bias": ref["b_global"]}}
    keys = jax.random.split(jax.random.key(0), episodes)
    in_episode = np.concatenate([np.tile(np.arange(ways).repeat(shots), (episodes, 1)), labels], 1)
    classes = jnp.take_along_axis(ref["class_ids"], in_episode, 1).ravel()

    def loss(params, query):
        weights = {"encoder": {}, "head": variables | {"params": params}, "classifier": classifier}
        tokens = jnp.concatenate([jax.lax.collapse(support, 1, 3), as_tokens(query)], 1)
        step = classes, Share.of(len(classes), ()), keys[0], Training(keys)
        batch = EpisodeBatch(options.task, jnp.array(labels), model, weights, lambda _: None, *step)
        batch.tokens = jax.lax.collapse(tokens, 0, 2)  # the reference starts from these
        metrics = objective.loss(batch, {})
        return metrics["loss"], metrics

    (grad_params, grad_query), metrics = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(
        variables["params"], ref["query"]
    )
    for name in ("metric_loss", "global_loss", "loss"):
        assert_close(metrics[name], ref[name])
    assert_close(grad_query, ref["grad_query"], 1e-4)
    assert_close(grad_params["fuse"]["w2"]["kernel"], ref["grad_w2"], 1e-4)

    def position_logits(support, query, key):
        training = Training(key, axes=("episodes",))
        bound = head.bind(variables, mutable=True)
        scores = bound(*bound.prepare_episode(Support.full(support), query), training)
        return scores.extras["position_logits"]

    mapped = jax.jit(jax.vmap(position_logits, axis_name="episodes"))
    logits = mapped(support, as_tokens(ref["query"]), keys)
    assert_close(logits.reshape(ref["position_logits"].shape), ref["position_logits"])


def resnet_variables(ref):
    """PyTorch's names and layout -> ours."""
    renames = [
        (r"^weights/(conv|bn)1", r"\1_stem"),
        (r"^weights/layer(\d)\.0", r"block\1"),
        (r"downsample\.0", "conv_skip"),
        (r"downsample\.1", "bn_skip"),
        (r"(conv\w+)\.weight", r"\1.kernel"),
        (r"\.weight", ".scale"),
        (r"running_", ""),
    ]
    variables = {}
    for name, value in ref.items():
        if name.startswith("weights/"):
            collection = "batch_stats" if "running_" in name else "params"
            for pattern, replacement in renames:
                name = re.sub(pattern, replacement, name)
            variables[f"{collection}.{name}"] = (
                value.transpose(2, 3, 1, 0) if value.ndim == 4 else value
            )
    return unflatten_dict(variables, ".")


@pytest.mark.parametrize(
    ("file", "name"), [("resnet12_pooled", "resnet12"), ("resnet12_strided", "resnet12_strided")]
)
def test_resnet12(file, name):
    ref = reference(file)
    widths = tuple(len(ref[f"weights/layer{i}.0.bn1.bias"]) for i in (1, 2, 3, 4))
    backbone, variables, images = (
        BACKBONES[name](widths=widths),
        resnet_variables(ref),
        ref["images"],
    )
    assert_close(jax.jit(backbone.apply)(variables, images), ref["eval_output"])
    training = Training(jax.random.split(jax.random.key(0), len(images)))
    features, _ = jax.jit(lambda v, x: backbone.apply(v, x, training, mutable=True))(
        variables, images
    )
    assert_close(features, ref["train_output"], 1e-4)


def test_patch_pyramid():
    ref = reference("patch_pyramid")
    image, grids = ref["image"], tuple(ref["grids"].tolist())
    boxes = []
    for grid in grids:
        edges = np.transpose(patch_edges(len(image), grid, PATCH_RATIO))
        boxes += [(top, left, bottom, right) for top, bottom in edges for left, right in edges]
    np.testing.assert_array_equal(boxes, ref["boxes"])
    patches = patch_pyramid(jnp.float32(image), None, grids, ref["patches"].shape[1])
    error = np.abs(patches - ref["patches"])
    assert error.max() < 1.01  # Pillow rounds after each of its two passes
