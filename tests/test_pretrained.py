import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from albums import (
    OTHERS,
    SENTENCES,
    SIGLIP,
    TINY_DINOV2,
    need_hub,
    photo,
    probe,
    write_dinov2,
    write_siglip,
)
from helpers import ROOT, train_args

from fsl_jax.backbones import pretrained, text
from fsl_jax.errors import UserError
from fsl_jax.main import main
from fsl_jax.model.encoder import Encoder
from fsl_jax.ops.resample import enlarge
from fsl_jax.workdir import Workdir

EXPECTED = np.load(ROOT / "tests/reference/pretrained.npz")


def opened(source):
    backbone = pretrained.build(pretrained.architecture(str(source)))
    variables = pretrained.encoder_variables(str(source), backbone)
    return backbone, {collection: own["backbone"] for collection, own in variables.items()}


def dinov2_tokens(source, size):
    backbone, variables = opened(source)
    run = jax.jit(lambda variables, x: backbone.apply(variables, x, method="tokens"))
    class_token, patches = run(variables, probe(size))
    return np.concatenate([class_token, np.reshape(patches, (-1, backbone.width))])[::16]


def test_a_folder_of_dinov2_weights_matches_transformers(tmp_path):
    np.testing.assert_allclose(dinov2_tokens(write_dinov2(tmp_path), 30), EXPECTED["tiny"], 0, 1e-4)


def test_the_default_matches_transformers():
    need_hub(name := pretrained.DEFAULT)
    np.testing.assert_allclose(dinov2_tokens(name, 224), EXPECTED[name], 0, 1e-3)


@pytest.mark.parametrize("name", OTHERS)
def test_other_transformers_match_theirs(name):
    need_hub(name)
    backbone, variables = opened(name)
    run = jax.jit(lambda variables, x: backbone.apply(variables, x, method="tokens"))
    vector, patches = run(variables, probe(224))
    np.testing.assert_allclose(np.vstack([vector, patches[0, -1, -2:]]), EXPECTED[name], 0, 1e-3)


def test_siglips_text_tower_matches_transformers():
    need_hub(SIGLIP)
    np.testing.assert_allclose(
        text.embed(SIGLIP, SENTENCES, jnp.float32), EXPECTED["text"], 0, 1e-3
    )


def test_joined_networks_each_get_their_own_pixels(tmp_path):
    def vector(name):
        backbone = pretrained.build(pretrained.architecture(name))
        encode = jax.jit(Encoder(backbone, size=28).apply)
        return np.ravel(encode(pretrained.encoder_variables(name, backbone), photo(0, 0)[None]))

    names = [str(write(tmp_path / write.__name__)) for write in (write_siglip, write_dinov2)]
    each = [own / np.linalg.norm(own) for own in map(vector, names)]
    np.testing.assert_allclose(vector("+".join(names)), np.concatenate(each), atol=1e-5)


@pytest.mark.parametrize(
    "name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "microsoft/resnet-50"]
)
def test_resnets_match_timm_and_transformers(name):
    need_hub(name)
    backbone, variables = opened(name)
    features = jax.jit(backbone.apply)(variables, probe(84))
    np.testing.assert_allclose(np.asarray(features)[0, ..., ::4], EXPECTED[name], 0, 1e-3)


@pytest.mark.parametrize(
    ("architecture", "millions"),
    [
        ({"name": "dinov2", "width": 768, "heads": 12}, 86.6),
        ({"name": "dinov2", "width": 1536, "depth": 40, "heads": 24, "swiglu": True}, 1136.5),
        ({"name": "resnet34"}, 21.3),
        ({"name": "resnet152"}, 58.1),
    ],
)
def test_other_sizes_have_their_published_parameter_counts(architecture, millions):
    backbone = pretrained.build(json.dumps(architecture))
    shapes = jax.eval_shape(backbone.init, jax.random.PRNGKey(0), probe(28))["params"]
    assert round(sum(leaf.size for leaf in jax.tree.leaves(shapes)) / 1e6, 1) == millions


def test_weights_in_half_precision_or_under_a_classifier_load(tmp_path):
    plain = opened(write_dinov2(tmp_path))[1]
    file = tmp_path / "model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    tensors = {f"dinov2.{name}": value.astype(jnp.bfloat16) for name, value in tensors.items()}
    safetensors.numpy.save_file(tensors, file)
    for ours, theirs in zip(*map(jax.tree.leaves, (opened(tmp_path)[1], plain)), strict=True):
        assert ours.dtype == np.float32
        np.testing.assert_allclose(ours, theirs, 0.01)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", "<html>Not found</html>", "is damaged"),
        ("config.json", "<html>", "not a model's description"),
        ("config.json", '{"model_type": "swin"}', "of the kind 'swin'"),
        ("config.json", json.dumps(TINY_DINOV2 | {"num_hidden_layers": 2}), "does not fit"),
        ("config.json", json.dumps(TINY_DINOV2 | {"mlp_ratio": 4}), "does not fit"),
        ("config.json", json.dumps(TINY_DINOV2 | {"num_hidden_layers": 0}), "does not fit"),
        ("config.json", json.dumps(TINY_DINOV2 | {"hidden_act": "mish"}), "hidden_act"),
        (
            "config.json",
            '{"architecture": "resnet18", "model_args": {"act_layer": "silu"}}',
            "silu",
        ),
    ],
)
def test_a_bad_folder_is_named(tmp_path, file, content, message):
    (write_dinov2(tmp_path) / file).unlink()
    if content:
        (tmp_path / file).write_text(content)
    with pytest.raises(UserError, match=message):
        opened(tmp_path)


def test_shards_another_activation_and_another_pixel_mean_are_honoured(tmp_path):
    usual = dinov2_tokens(write_dinov2(tmp_path), 30)
    tensors = safetensors.numpy.load_file(whole := tmp_path / "model.safetensors")
    whole.unlink()
    shards = {name: f"model-{len(name) % 2}.safetensors" for name in tensors}
    for file in set(shards.values()):
        safetensors.numpy.save_file(
            {k: v for k, v in tensors.items() if shards[k] == file}, tmp_path / file
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    np.testing.assert_array_equal(dinov2_tokens(tmp_path, 30), usual)

    (tmp_path / "config.json").write_text(json.dumps(TINY_DINOV2 | {"hidden_act": "relu"}))
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_mean": 0.5, "image_std": [1, 2, 3]}'
    )
    assert np.abs(dinov2_tokens(tmp_path, 30) - usual).max() > 0.01
    pixels = opened(tmp_path)[0].preprocessing
    assert (pixels.mean, pixels.std) == ((0.5, 0.5, 0.5), (1, 2, 3))


def test_without_a_network_the_user_is_told_how_to_give_a_folder(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match=r"copy config.json and model.safetensors .* into a folder"):
        opened(pretrained.DEFAULT)


def test_enlarging_is_lanczos_and_the_same_inside_the_encoder(tmp_path):
    image = photo(0, 0)[:10, :10]
    expected = jax.jit(lambda x: jax.image.resize(x * 1.0, (28, 28, 3), "lanczos5"))(image)
    np.testing.assert_allclose(enlarge(image, 28), np.clip(expected, 0, 255), atol=1e-2)

    backbone = opened(write_dinov2(tmp_path))[0]
    variables = pretrained.encoder_variables(str(tmp_path), backbone)
    encode = jax.jit(Encoder(backbone, size=28).apply)
    small, large = (encode(variables, x[None]) for x in (image, enlarge(image, 28)))
    np.testing.assert_allclose(small, large, atol=1e-4)


@pytest.mark.parametrize(("method", "frozen"), [("ssformers", True), ("can", False)])
def test_a_run_trains_on_published_weights_and_outlives_them(tmp_path, method, frozen):
    source, run = write_dinov2(tmp_path / "weights"), tmp_path / "run"
    published = opened(source)[1]["params"]
    options = {
        "backbone.name": source,
        "backbone.frozen": frozen,
        "features.size": 14,
        "pretrain.steps": 0,
        "train.validations": 0,
    }
    assert main(train_args(f"{method}:glyphs,pretrained", run, options)) == 0
    shutil.rmtree(source)

    trained = Workdir(run).trained().weights["encoder"]["params"]["backbone"]
    moved = jax.tree.leaves(jax.tree.map(lambda a, b: np.abs(a - b).max(), trained, published))
    assert max(moved) == 0 if frozen else 0 < max(moved) < 0.01
    assert (
        main(
            train_args(f"{method}:glyphs,pretrained", run, options)
            if frozen
            else ["eval", f"--workdir={run}"]
        )
        == 0
    )
