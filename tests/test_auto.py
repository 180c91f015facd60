"""The head that tunes itself, the class names, the second look and the cache."""

import numpy as np
import pytest
from albums import SMALL, photo, photos, watching, write_dinov2, write_siglip
from clusters import answers, centres, clusters, probabilities
from PIL import Image
from sklearn.linear_model import Ridge

from fsl_jax import FewShotClassifier
from fsl_jax.backbones import text
from fsl_jax.classifier import advice, cache, names, storage, zoom
from fsl_jax.classifier.embedding import Embedder
from fsl_jax.classifier.examples import Examples, unit
from fsl_jax.classifier.regression import Regression
from fsl_jax.data.readers import images
from fsl_jax.errors import UserError


def accuracy(classifier, query, truth):
    return np.mean(probabilities(classifier, query).argmax(1) == truth)


@pytest.mark.parametrize("count", [6, 40])
def test_the_regression_and_its_leave_one_out_are_scikit_learns(count):
    rng = np.random.default_rng(count)
    x, y = (rng.normal(size=(count, width)).astype("f") for width in (12, 3))
    weights, rows = rng.uniform(0.2, 3, count), np.arange(count)
    regression = Regression(x, weights)
    moments = regression.moments(y.__getitem__)

    def theirs(rows):
        return Ridge(0.7).fit(x[rows], y[rows], weights[rows])

    kernel, bias = regression.solve(moments, 0.7)
    np.testing.assert_allclose(x @ kernel + bias, theirs(rows).predict(x), atol=1e-4)
    expected = [y[i] - theirs(rows != i).predict(x[i : i + 1])[0] for i in rows]
    found = regression.misses(y.__getitem__, moments, 0.7, rows)
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_a_class_of_one_example_costs_the_others_little(network):
    classifier, query, truth = clusters(network, [100] * 10 + [1], 0, 2.0, 2200, auto=True)
    usual = truth < 10
    before = accuracy(classifier.minus([], [10]), query[usual], truth[usual])
    assert accuracy(classifier, query[~usual], truth[~usual]) > 0.1
    assert 0.6 < before < accuracy(classifier, query[usual], truth[usual]) + (1 - before) / 6


def test_noisier_examples_get_a_higher_penalty_and_lower_confidence(network):
    penalties = []
    for spread in (1.0, 2.5):
        classifier, query, truth = clusters(network, [5] * 10, 0, spread, 1000, auto=True)
        sure = probabilities(classifier, query).max(1).mean()
        assert sure == pytest.approx(accuracy(classifier, query, truth), abs=0.1)
        penalties.append(classifier.judge.linear.penalty)
    assert penalties[1] > penalties[0]


@pytest.mark.parametrize("shots", [1, 5])
def test_right_names_help_and_wrong_ones_cost_nothing(network, shots):
    found = []
    for seed in range(8):
        classifier, query, truth = clusters(network, [shots] * 12, seed, 1.6, auto=True)
        words = 25 * unit(centres(12, seed)[:, 0]).astype("f")
        named = (names.Names(dict(enumerate(np.roll(words, k, 0))), (0, 32)) for k in (0, 5))
        each = classifier, *(classifier.changed(names=own) for own in named)
        found.append([accuracy(own, query, truth) for own in each])
    none, right, wrong = np.mean(found, 0)
    assert right > none + 0.05
    assert wrong > none - 0.005


def test_the_text_tower_is_loaded_only_for_new_names_in_words(tmp_path, monkeypatch):
    model = f"{write_siglip(tmp_path / 'siglip')}+{write_dinov2(tmp_path / 'dino')}"
    asked, embed = [], text.embed
    monkeypatch.setattr(text, "embed", lambda *a: asked.append(a[1]) or embed(*a))
    pictures, labels = photos([2, 2])
    for classes in (labels, np.array(["class_3", "B"])[labels]):
        FewShotClassifier(model).fit(pictures, classes)
    assert not asked
    FewShotClassifier(model).fit(pictures, np.array(["cat", "dog"])[labels]).save(
        tmp_path / "a.fsl"
    )
    loaded = FewShotClassifier.load(tmp_path / "a.fsl").partial_fit([], [], ["02_SnowyOwl"])
    assert asked[1:] == [["this is a photo of Snowy Owl."]]
    proba = loaded.predict_proba([photo(0, 9)])
    assert loaded.classes_.tolist() == ["02_SnowyOwl", "cat", "dog"]
    assert proba.sum() == pytest.approx(1) and proba[0, 0] > 0 and proba[0, 1] > proba[0, 2]
    (tmp_path / "siglip/tokenizer.json").unlink()
    with pytest.warns(UserWarning, match="names are not used"):
        assert "emu" in loaded.partial_fit([photo(3, 0)], ["emu"]).classes_


def test_rare_patches_tell_flaws_apart_that_the_whole_picture_hides(weights):
    def flawed(count, seed):
        rng, labels = np.random.default_rng(seed), np.arange(count) % 2
        pictures = [np.tile(photo(0, seed + i, 40), (2, 2, 1)) for i in range(count)]
        for picture, label in zip(pictures, labels, strict=True):
            top, left = 7 * rng.integers(8, size=2)
            picture[top : top + 7, left : left + 7] = photo(1 + label, 0)[:7, :7]
        return pictures, labels

    scores = [
        FewShotClassifier(weights, head, {"features.size": 56})
        .fit(*flawed(10, 0))
        .score(*flawed(40, 50))
        for head in ("ridge", "auto")
    ]
    assert scores[1] > max(0.9, scores[0] + 0.15)


def test_the_photos_named_for_labelling_beat_random_ones(network):
    gains = []
    for seed in range(6):
        classifier, query, truth = clusters(network, [1] * 20, seed, 1.0, 900, [1, 8] * 10, True)
        shortlist = advice.Shortlist(30)
        for place, answer in enumerate(answers(classifier, query[:400])):
            shortlist.add(place, answer)
        assert len(set(shortlist.chosen())) == 30
        each = []
        for chosen in (shortlist.chosen(), np.random.default_rng(seed).permutation(400)[:30]):
            rows = classifier.examples.rows
            new = (rows[truth[i]] for i in chosen)
            rows += [
                x._replace(photo=x.photo._replace(tokens=query[i]))
                for x, i in zip(new, chosen, strict=True)
            ]
            guesses = probabilities(
                classifier.changed(examples=Examples.of(rows)), query[400:]
            ).argmax(1)
            each.append(
                np.mean(np.bincount(truth[400:], guesses == truth[400:]) / np.bincount(truth[400:]))
            )
        gains.append(each[0] - each[1])
    assert np.mean(gains) > 0


@pytest.mark.parametrize(
    ("size", "corner", "turned"),
    [
        ((1344, 224), (672, 0), False),
        ((1344, 224), (1008, 0), True),
        ((896, 896), (112, 560), False),
    ],
)
def test_a_small_object_is_looked_at_closely(weights, tmp_path, size, corner, turned):
    embedder = storage.open_classifier(weights, None, {"features.size": 112}).embedder
    side = 224 if size[0] > size[1] else 168
    thing = Image.fromarray(photo(1, 0)[:3, :3]).resize((side, side), Image.Resampling.NEAREST)
    (scene := Image.new("RGB", size, "grey")).paste(thing, corner)
    tags = Image.Exif()
    tags[0x0112] = 6 if turned else 1
    scene.rotate(90 * turned, expand=True).save(file := tmp_path / "a.jpg", exif=tags)
    assert images.sides(file) == size
    (close,), (whole,) = embedder([file]), Embedder(embedder.network)([file])
    box = np.multiply(zoom.object_box(close.patches, *size), 2 * size)
    np.testing.assert_allclose(box, [*corner, *np.add(corner, side)], atol=0.3 * side)
    assert not np.allclose(close.tokens, whole.tokens, atol=0.01)
    (close,), (whole,) = embedder([thing]), Embedder(embedder.network)([thing])
    np.testing.assert_allclose(close.tokens, whole.tokens, atol=1e-5)


def test_the_cache_goes_by_content_network_and_preprocessing(root, monkeypatch, tmp_path):
    model, embedded = write_dinov2(root / "weights"), watching(monkeypatch)

    def count(pictures, **options):
        embedded.clear()
        FewShotClassifier(model, options=SMALL | options).transform(pictures)
        return len(embedded)

    pictures = photos([3])[0]
    Image.fromarray(pictures[0]).save(file := root / "renamed.png")
    assert [count(pictures[:2]), count([file, *pictures]), count(pictures)] == [2, 1, 0]
    assert count(pictures, **{"features.size": 21}) == 3
    weights = bytearray((model / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (model / "model.safetensors").write_bytes(weights)
    assert count(pictures) == 3
    (tmp_path / "cache/embeddings/photos.sqlite").write_bytes(b"damaged" * 1000)
    assert [count(pictures), count(pictures)] == [3, 0]
    monkeypatch.setenv(cache.LIMIT, "lots")
    with pytest.raises(UserError, match="number of gigabytes"):
        count(pictures)


def test_the_cache_keeps_to_its_limit_and_what_a_large_folder_needs_again(root, monkeypatch):
    monkeypatch.setenv(cache.LIMIT, "0.0005")

    def visit(keys):
        own, hits = cache.Cache(), 0
        for key in keys:
            hits += len(found := own.get([key]))
            own.put({} if found else {key: {"x": np.zeros(50_000, np.int8)}})
        return hits

    hits = [visit("abcdefghijklmnop") for _ in range(3)]
    assert hits[0] == 0 and hits[1] == hits[2] > 5
    assert [visit("xyz"), visit("xyz")] == [0, 3]
    assert (root.parent / "cache/embeddings/photos.sqlite").stat().st_size < 510_000
