import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
from albums import SMALL, photo, photos, write_dinov2
from on_devices import compilations
from PIL import Image
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

from fsl_jax import FewShotClassifier, heads
from fsl_jax.classifier import audit, examples, scoring, storage
from fsl_jax.classifier.core import Classifier
from fsl_jax.classifier.examples import Examples
from fsl_jax.errors import UserError
from fsl_jax.evaluation import inference

SUPPORT, QUERY = photos([3, 3, 3]), photos([4, 4, 4], first=100)
NEED_TRAINING = ("feat", "relation", "covamnet", "renet", "leo", "mtl", "tadam", "tpn")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_dinov2(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def fitted(weights):
    return FewShotClassifier(weights, options=SMALL).fit(*SUPPORT)


@pytest.fixture(scope="module")
def network(weights):
    return storage.open_classifier(weights, None, SMALL).network


def clusters(network, counts, seed, spread=1.0, queries=200):
    """A classifier over Gaussian classes, given as tokens; and queries with their labels."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(len(counts), 1, 32))
    labels, truth = np.repeat(np.arange(len(counts)), counts), np.arange(queries) % len(counts)
    tokens, query = (np.float32(rng.normal(centres[y], spread)) for y in (labels, truth))
    names = [str(row) for row in range(len(labels))]
    return Classifier(network, Examples(tokens, labels.tolist(), names, names, {})), query, truth


def probabilities(classifier, query, **options):
    return np.array([answer.probabilities for answer in classifier.answers(query, **options)])


def test_it_follows_scikit_learns_conventions(fitted):
    assert is_classifier(fitted)
    assert fitted.classes_.tolist() == [0, 1, 2]
    assert fitted.score(*QUERY) == fitted.leave_one_out_accuracy_ == 1
    proba = fitted.predict_proba(QUERY[0])
    np.testing.assert_allclose(proba.sum(1), 1)
    labels, top = fitted.predict_top_k(QUERY[0], 2)
    np.testing.assert_array_equal(labels[:, 0], QUERY[1])
    np.testing.assert_array_equal(top, -np.sort(-proba)[:, :2])
    assert fitted.predict_proba([]).shape == (0, 3)
    with pytest.raises(NotFittedError):
        clone(fitted).predict(QUERY[0])
    assert cross_val_score(clone(fitted), *QUERY, cv=2).tolist() == [1, 1]
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fitted)).predict_proba(QUERY[0]), proba)


def test_a_photo_scores_the_same_in_any_form_and_any_company(fitted, tmp_path):
    array = QUERY[0][5]
    Image.fromarray(array).save(path := tmp_path / "photo.PNG")
    expected = fitted.predict_proba(np.stack(QUERY[0]))[5:6]
    for form in (array, [array], [array / 255], path, str(path), Image.fromarray(array)):
        np.testing.assert_allclose(fitted.predict_proba(form), expected, atol=1e-5)


def test_a_small_photo_is_embedded_as_in_evaluation(network):
    small = photo(0, 0)[:9, :9]
    (ours,) = examples.embed(network, examples.read(network, [small]))
    np.testing.assert_allclose(
        ours, inference.embed(network.encoder, [None], small[None])[0][0], 0, 1e-4
    )


def test_later_calls_compile_nothing(fitted):
    fitted.predict(QUERY[0][:2])
    with compilations() as lowered:
        for images in (QUERY[0][:1], QUERY[0] * 9, [np.zeros((9, 50), np.uint8)]):
            fitted.predict(images)
    assert not lowered


def test_the_order_of_the_examples_changes_nothing(fitted):
    images, labels = photos([2, 5, 3])
    order = np.random.default_rng(0).permutation(10)
    given = clone(fitted).fit(images, labels)
    shuffled = clone(fitted).fit([images[i] for i in order], labels[order])
    np.testing.assert_allclose(*(c.predict_proba(QUERY[0]) for c in (given, shuffled)), atol=1e-5)


@pytest.mark.parametrize("head", [name for name in heads.names() if name not in NEED_TRAINING])
def test_every_head_that_needs_no_training_works_with_unequal_shots(weights, head):
    options = SMALL | ({"head.steps": 2} if head in ("maml", "fine_tuning") else {})
    classifier = FewShotClassifier(weights, head, options).fit(*photos([1, 2, 3]))
    assert classifier.score(*QUERY) == 1


@pytest.mark.parametrize(
    ("params", "data", "message"),
    [
        *(({"head": head}, SUPPORT, "need training") for head in NEED_TRAINING),
        ({"head": "rigde"}, SUPPORT, "Did you mean ridge"),
        ({"options": {"train.steps": 1}}, SUPPORT, "has no effect"),
        ({"model": "./nowhere"}, SUPPORT, "There is no folder"),
        ({}, photos([3]), "from 2 to 5,000 classes"),
        ({}, (SUPPORT[0], [0, 1]), "9 images and 2 labels"),
        ({}, ([photo(0, 0), "gone.jpg", np.full((9, 9), -1)], [0, 1, 1]), "gone.jpg .*image 2"),
    ],
)
def test_mistakes_are_named(fitted, params, data, message):
    with pytest.raises(UserError, match=message):
        clone(fitted).set_params(**params).fit(*data)


def test_sizes_past_the_limits_are_refused(fitted, monkeypatch):
    monkeypatch.setattr(examples, "MOST_BYTES", 8 * 32 * 4)
    with pytest.raises(UserError, match="the limit is 8 examples"):
        clone(fitted).fit(*SUPPORT)
    with pytest.raises(UserError, match="transduction takes up to"):
        scoring.check_transduction(np.zeros((1, 1, 384)), 1000, 10_000, self_training=True)


def test_an_unreadable_query_is_named_and_the_others_are_classified(fitted):
    with pytest.warns(UserWarning, match="gone.jpg"):
        assert fitted.predict([photo(2, 9), "gone.jpg", photo(1, 9)]).tolist() == [2, "unknown", 1]
    with pytest.warns(UserWarning, match="gone.jpg"):
        labels, _ = fitted.predict_top_k([photo(2, 9), "gone.jpg"], 1)
    assert labels.tolist() == [[2], ["unknown"]]
    with pytest.warns(UserWarning, match="gone.jpg"):
        assert fitted.score([photo(2, 9), "gone.jpg"], [2, 1]) == 0.5
    with pytest.raises(UserError, match="No image could be read"):
        fitted.predict("gone.jpg")
    with pytest.raises(UserError, match="channels first"):
        fitted.predict(photo(2, 9).transpose(2, 0, 1))


def test_a_saved_classifier_stands_alone_and_grows_without_embedding_again(tmp_path, monkeypatch):
    source, file = write_dinov2(tmp_path / "weights"), tmp_path / "saved.fsl"
    images, labels = photos([3, 3, 3, 3])
    whole = FewShotClassifier(source, options=SMALL).fit(images, labels)
    part = clone(whole).fit(images[:5], labels[:5])
    part.save(file)
    shutil.rmtree(source)

    loaded = FewShotClassifier.load(file)
    np.testing.assert_array_equal(loaded.predict_proba(images), part.predict_proba(images))
    embedded, embed = set(), inference.embed_batches

    def watched(encoder, heads, batches):
        batches = list(batches)
        embedded.update(np.uint8(image).tobytes() for _, batch, _ in batches for image in batch)
        return embed(encoder, heads, batches)

    monkeypatch.setattr(inference, "embed_batches", watched)
    loaded.partial_fit(images[3:], labels[3:])
    assert embedded == {image.tobytes() for image in images[5:]}
    np.testing.assert_allclose(loaded.predict_proba(images), whole.predict_proba(images), atol=1e-5)
    grown = FewShotClassifier(file).partial_fit(images[5:], labels[5:])
    np.testing.assert_allclose(grown.predict_proba(images), whole.predict_proba(images), atol=1e-5)
    assert FewShotClassifier.load(file, head="protonet").predict(images[:5]).tolist() == [
        *labels[:5]
    ]
    with pytest.raises(UserError, match="other features"):
        FewShotClassifier.load(file, head="dn4")


def test_damaged_newer_and_foreign_files_are_refused(fitted, weights, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="is not such an output"):
        fitted.save(weights / "model.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT", storage.FORMAT + 1)
        fitted.save(file := tmp_path / "saved.fsl")
    with pytest.raises(UserError, match="Upgrade fsl_jax"):
        FewShotClassifier.load(file)
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(UserError, match="is damaged"):
        FewShotClassifier.load(file)


@pytest.mark.parametrize("shots", [1, 10])
def test_photos_of_no_class_are_unknown(fitted, shots):
    classifier = clone(fitted).set_params(unknown=0.05, unknown_label=-1).fit(*photos([shots] * 3))
    images, labels = photos([10] * 8, first=100)
    given = classifier.predict(images)
    assert (given == labels)[labels < 3].mean() > 0.8
    assert (given == -1)[labels >= 3].mean() > (0.9 if shots > 1 else 0.2)


def test_a_mislabelled_example_is_pointed_out(fitted):
    images, labels = photos([6, 6, 6])
    assert clone(fitted).fit(images, labels).suspects_ == []
    labels[2] = 1
    classifier = clone(fitted).fit(images, labels)
    assert classifier.suspects_ == [("image 2", 1, 0)]
    assert classifier.leave_one_out_accuracy_ == 17 / 18


def test_leave_one_out_never_sees_the_example(network):
    classifier = clusters(network, [30] * 4, seed=0, spread=1000)[0]
    assert classifier.leave_one_out_accuracy < 0.4
    assert (classifier.audit.guess >= 0).all()


@pytest.mark.parametrize("head", ["ridge", "protonet", "matching"])
def test_a_class_is_not_favoured_for_having_more_examples(network, head):
    network = network.changed({"head.name": head})
    draws = (clusters(network, [2, 2, 20, 20], seed, spread=1.5) for seed in range(20))
    given = np.concatenate([probabilities(c, query).argmax(1) for c, query, _ in draws])
    assert (given >= 2).mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("options", [{}, {"head.name": "protonet", "head.scale": 1000.0}])
def test_confidence_follows_accuracy_whatever_the_heads_scale(network, options):
    network = network.changed(options)
    for spread in (1.5, 2.5):
        classifier, query, truth = clusters(network, [15] * 10, 0, spread, queries=1000)
        proba = probabilities(classifier, query)
        assert proba.max(1).mean() == pytest.approx((proba.argmax(1) == truth).mean(), abs=0.08)


def test_with_single_examples_a_heads_scale_does_not_set_its_confidence(network):
    def confidence(options):
        classifier, query, _ = clusters(network.changed(options), [1] * 5, 0, spread=1.5)
        return probabilities(classifier, query).max(1).mean()

    for scale in (0.1, 100.0):
        own = confidence({"head.name": "matching", "head.scale": scale})
        assert own == pytest.approx(confidence({}), abs=0.05)


def test_a_head_that_shares_photos_among_classes_refuses_too_few(network):
    classifier = clusters(network.changed({"head.name": "tim"}), [1] * 3, 0)[0]
    with pytest.raises(UserError, match="has only 1"):
        next(classifier.classify([photo(0, 0)]))


def test_transduction_gains_on_one_shot(network, fitted):
    draws = [clusters(network, [1] * 5, seed, queries=75) for seed in range(10)]
    alone, together = (
        np.mean([probabilities(c, q, self_training=on).argmax(1) == y for c, q, y in draws])
        for on in (False, True)
    )
    assert together > alone + 0.03
    transductive = clone(fitted).set_params(transductive=True).fit(*SUPPORT)
    assert transductive.score(*QUERY) == 1
    assert (transductive.predict_proba(QUERY[0]) != fitted.predict_proba(QUERY[0])).any()


def test_a_thousand_classes(network):
    classifier, query, truth = clusters(network, [1, 2] * 500, 0, spread=0.2, queries=3)
    np.testing.assert_array_equal(probabilities(classifier, query).argmax(1), truth)
    assert classifier.leave_one_out_accuracy > 0.99


def test_an_audit_of_many_classes_holds_few_logits_and_finds_the_same(network, monkeypatch):
    whole = clusters(network, [5] * 60, 0, spread=1.5)[0].audit
    sizes, log_softmax = [], audit.log_softmax
    monkeypatch.setattr(audit, "MOST_LOGITS", 6000)
    monkeypatch.setattr(audit, "log_softmax", lambda x: sizes.append(x.size) or log_softmax(x))
    in_parts = clusters(network, [5] * 60, 0, spread=1.5)[0].audit
    assert max(sizes) <= 6000
    np.testing.assert_array_equal(in_parts.guess, whole.guess)
    np.testing.assert_allclose(in_parts.own_probability, whole.own_probability, atol=0.1)


def test_a_table_of_one_column_is_its_images(fitted, tmp_path):
    Image.fromarray(SUPPORT[0][0]).save(path := tmp_path / "a.png")
    assert fitted.predict(np.array([[path]] * 2)).tolist() == [SUPPORT[1][0]] * 2
    with pytest.raises(UserError, match="Give one column"):
        fitted.predict(np.array([[str(path), "cat"]]))


def level_rounds(counts):
    """Each class's examples, and the rows that the rounds use of it."""
    members = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
    rows = scoring.rounds(members)
    assert rows.shape[1:] == (len(counts), min(counts))
    assert all(len(set(own)) == min(counts) for own in rows.reshape(-1, min(counts)))
    pairs = zip(members, rows.swapaxes(0, 1), strict=True)
    return [(set(own), set(used.ravel())) for own, used in pairs]


@pytest.mark.parametrize("seed", range(5))
def test_rounds_are_level_and_use_every_example(seed):
    rng = np.random.default_rng(seed)
    counts = [1 + seed, *rng.integers(1 + seed, 2000, 20), 2000]
    assert all(used == own for own, used in level_rounds(counts))


def test_past_their_limit_rounds_stay_level_and_repeat_no_example_of_a_large_class():
    *small, (own, used) = level_rounds([1] * 63 + [2000])
    assert all(used == own for own, used in small)
    assert used < own
    assert len(used) == scoring.MOST_TOKENS // 64


def test_the_last_example_of_a_large_class_counts(network):
    classifier, query, _ = clusters(network, [1, 100], 0)
    tokens = classifier.examples.tokens.copy()
    tokens[-1] *= -1
    other = Classifier(network, replace(classifier.examples, tokens=tokens), classifier.audit)
    assert np.abs(probabilities(other, query) - probabilities(classifier, query)).max() > 1e-3


@pytest.mark.parametrize(("room", "fits"), [(2**30, 3), (0, 3 * 8)])
def test_a_support_is_fitted_once_if_there_is_room(network, monkeypatch, room, fits):
    classifier, query, _ = clusters(network, [2, 6], 0)  # 3 rounds, and 4 calls for the queries
    assert classifier.audit
    calls, fit = [], scoring._fit
    monkeypatch.setattr(scoring, "MOST_FITTED_BYTES", room)
    monkeypatch.setattr(scoring, "_fit", lambda *a: calls.append(a) or fit(*a))
    np.testing.assert_array_equal(*(probabilities(classifier, query) for _ in range(2)))
    assert len(calls) == fits
