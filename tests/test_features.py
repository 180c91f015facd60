"""Features from elsewhere, `fsl-jax embed`, and training on a frozen backbone's features."""

import chex
import numpy as np
import pytest
from helpers import FLOAT32, reduced_run
from PIL import Image

import fsl_jax
from fsl_jax import experiment
from fsl_jax.config import loading
from fsl_jax.errors import UserError
from fsl_jax.evaluation import inference, results
from fsl_jax.main import main
from fsl_jax.workdir import Workdir

LABELS = np.arange(30).repeat(24)
SPLIT = np.array(["base", "val", "novel"]).repeat([480, 120, 120])
QUICK = {"eval.episodes": 200, "eval.shots": 1, "validation.episodes": 20}


def features(positions=()):
    """Only the first 4 channels tell the class, and the others are loud."""
    rng = np.random.default_rng(0)
    x = rng.normal(0, [0.3] * 4 + [2] * 8, (720, *positions, 12))
    x[..., :4] += rng.normal(size=(30, *[1] * len(positions), 4))[LABELS]
    return x.astype(np.float32)


def run_on(file, method, workdir, options=None):
    options = QUICK | {"data.path": file} | (options or {})
    return experiment.run(loading.load(f"configs/{method}.py:features", options), workdir)[0]


def test_the_accuracy_is_that_of_a_plain_loop():
    x, rng, hits = features().reshape(30, 24, 12), np.random.default_rng(0), []
    for _ in range(3000):
        images = np.array([rng.permutation(own)[:7] for own in x[rng.permutation(30)[:4]]])
        distances = ((images[:, 2:, None] - images[:, :2].mean(1)) ** 2).sum(-1)
        hits.append(distances.argmin(-1) == np.arange(4)[:, None])
    options = {"head.metric": "euclidean"}
    row = fsl_jax.evaluate_features(features(), LABELS, ways=4, shots=2, queries=5, options=options)
    assert row["accuracy"] == pytest.approx(100 * np.mean(hits), abs=2.5 * row["ci95"])
    assert row["ci95"] < 0.6


def test_a_file_without_splits_is_tested_whole_in_any_order(tmp_path):
    order = np.random.default_rng(0).permutation(720)
    np.savez(
        tmp_path / "f.npz",
        features=features()[order].astype(float),
        labels=LABELS[order, None] * 1.0,
    )
    row = run_on(tmp_path / "f.npz", "protonet", tmp_path / "run")
    assert (
        row["accuracy"] == fsl_jax.evaluate_features(features(), LABELS, episodes=200)["accuracy"]
    )
    assert (row["notes"], row["comparable"]) == ([], True)
    assert (
        experiment.retest(tmp_path / "run", {"eval.ways": 30})[0]["fingerprint"]
        == row["fingerprint"]
    )


@pytest.mark.slow
def test_a_head_trains_on_them_and_is_reported(tmp_path, optimised):
    np.savez(tmp_path / "f.npz", features=features([4]), labels=LABELS, split=SPLIT)
    options = {
        "train.steps": 300,
        "train.learning_rate": 0.01,
        "head.key_width": 4,
        "train.validations": 1,
    }
    row = run_on(tmp_path / "f.npz", "ssformers", tmp_path / "run", options)
    assert row["protonet"]["difference"] > 10
    assert main(["report", f"--workdir={tmp_path / 'run'}"]) == 0
    assert (tmp_path / "run/figures/extras.png").exists()
    with pytest.raises(UserError, match="no backbone"):
        fsl_jax.FewShotClassifier(tmp_path / "run").fit(np.zeros((2, 8, 8, 3)), [0, 1])
    np.savez(tmp_path / "g.npz", features=features(), labels=LABELS)
    with pytest.raises(UserError, match=r"shape \(4, 12\)"):
        experiment.retest(tmp_path / "run", {"data.path": tmp_path / "g.npz"})


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"labels": LABELS[1:]}, "720 rows of features"),
        ({"labels": LABELS.astype(object)}, "holds Python objects"),
        ({"labels": LABELS / 7}, "whole numbers or text"),
        ({"labels": None}, "holds features, and must be"),
        (
            {"features": np.where(np.arange(720)[:, None] == 5, np.nan, features())},
            "NaN or infinity: 5.",
        ),
        ({"features": np.zeros((720, 2, 2, 2))}, "[images, positions, channels]"),
        ({"split": np.array(["train", "val", "test"] * 240)}, "share classes"),
        ({"split": np.zeros(720, int)}, "Choose from: train"),
    ],
)
def test_a_bad_file_is_refused(arrays, cause, tmp_path, capsys):
    arrays = {"features": features(), "labels": LABELS} | arrays
    np.savez(tmp_path / "f.npz", **{k: v for k, v in arrays.items() if v is not None})
    words = ["--config=configs/protonet.py:features", f"--workdir={tmp_path / 'run'}"]
    assert main([*words, f"--config.data.path={tmp_path / 'f.npz'}"]) == 1
    assert cause in capsys.readouterr().err


def test_embedded_images_give_the_runs_own_accuracy(pretrained, tmp_path):
    out, (own, *_) = tmp_path / "f.npz", results.read(Workdir(pretrained))
    assert main(["embed", f"--model={pretrained}", "--dataset=glyphs", f"--out={out}"]) == 0
    row = run_on(out, "protonet", tmp_path / "run")
    assert row["accuracy"] == pytest.approx(own["protonet"]["accuracy"], abs=2 * own["ci95_images"])
    assert (
        Workdir(tmp_path / "run").description()["training_classes"]
        == Workdir(pretrained).description()["training_classes"]
    )


def test_embed_keeps_paths_and_labels_together_and_others_files_whole(pretrained, root, capsys):
    colours = {"red/a.png": "red", "red/b.png": "black", "sky/a.png": "blue"}
    for name, colour in colours.items():
        (root / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (40, 40), colour).save(root / name)
    (root / "red/0.png").write_bytes(b"broken")
    words = ["embed", f"--model={pretrained}", f"--out={root / 'f.npz'}"]
    assert main([*words, f"--query={root}"]) == 1
    assert "0.png" in capsys.readouterr().err
    assert main([*words, f"--query={root}", "--config.data.skip_unreadable"]) == 0
    every = dict(np.load(root / "f.npz"))
    assert every["paths"].tolist() == [str(root / name) for name in colours]
    assert every["labels"].tolist() == ["red", "red", "sky"]
    assert main([*words, f"--query={root / 'sky/a.png'}"]) == 0
    np.testing.assert_array_equal(np.load(root / "f.npz")["features"], every["features"][2:])
    np.savez(root / "f.npz", **every, mine=[1])
    assert main([*words, f"--query={root / 'sky'}"]) == 1
    assert np.load(root / "f.npz")["mine"] == [1]


def test_cached_features_train_the_same_head_and_embed_each_image_once(
    pretrained, tmp_path, monkeypatch
):
    options = FLOAT32 | {
        "backbone.from_run": str(pretrained),
        "backbone.frozen": True,
        "train.steps": 12,
    }
    options |= {"train.optimizer": "sgd", "train.learning_rate": 0.1, "train.validations": 2}
    options |= {"validation.episodes": 10, "validation.images_per_class": 4, "eval.episodes": 10}
    embed, embedded = inference.embed, []

    def noting(encoder, heads, images, rows, *rest, **more):
        embedded.extend([rows] * (images.ndim == 4))
        return embed(encoder, heads, images, rows, *rest, **more)

    monkeypatch.setattr(inference, "embed", noting)
    reduced_run("feat", tmp_path / "cached", options)
    training, _, _ = embedded  # and the validation images, and the test's
    assert len(set(training)) == len(training) < 12 * 35
    reduced_run("feat", tmp_path / "plain", options | {"train.cache_features": False})
    cached, plain = (Workdir(tmp_path / name).trained() for name in ("cached", "plain"))
    assert cached.weights["head"]["params"]["adapt"]["out"]["kernel"].any()
    chex.assert_trees_all_close(cached.weights, plain.weights, atol=1e-4)
    assert cached.about["best"] == pytest.approx(plain.about["best"])
