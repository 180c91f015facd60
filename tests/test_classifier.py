import io
import pickle
import shutil

import numpy as np
import pytest
from albums import SMALL, photo, photos, watching, write_classes, write_dinov2
from on_devices import compilations
from PIL import Image
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline

from fsl_jax import FewShotClassifier, heads
from fsl_jax.classifier import examples, fine_tuning, storage, transduction
from fsl_jax.classifier.embedding import Embedder
from fsl_jax.data.augment import Augment
from fsl_jax.errors import UserError
from fsl_jax.evaluation import inference

SUPPORT, QUERY = photos([3, 3, 3]), photos([4, 4, 4], first=100)
NEED_TRAINING = ("feat", "relation", "covamnet", "renet", "leo", "mtl", "tadam", "tpn")


@pytest.fixture(scope="module")
def fitted(weights):
    return FewShotClassifier(weights, options=SMALL).fit(*SUPPORT)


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
    (ours,) = Embedder(network)([small])
    np.testing.assert_allclose(
        ours.tokens, inference.embed(network.encoder, [None], small[None])[0][0], 0, 1e-4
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
        ({"head": "auto", "options": {"head.penalty": 1}}, SUPPORT, "chooses its own"),
        ({"fine_tune": True}, SUPPORT, "at least 8 examples"),
        ({}, (*SUPPORT, ["a"]), "Use one kind"),
        ({}, ([], [], ["cat", "dog"]), "needs a text tower"),
        ({}, ([], []), "no examples"),
        ({}, ([photo(0, 0)] * 5001, range(5001)), "up to 5,000 classes"),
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
        transduction.check_size(10**6, 4 * 1152)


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
    monkeypatch.setenv("FSL_JAX_EMBEDDINGS_GB", "0")
    embedded = watching(monkeypatch)
    loaded.partial_fit(images[3:], labels[3:])
    assert sorted(embedded) == sorted(image.tobytes() for image in images[5:])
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


def test_the_estimator_is_transductive_on_request(fitted):
    transductive = clone(fitted).set_params(transductive=True).fit(*SUPPORT)
    assert transductive.score(*QUERY) == transductive.score([QUERY[0][0]], [0]) == 1
    assert (transductive.predict_proba(QUERY[0]) != fitted.predict_proba(QUERY[0])).any()


def test_a_table_of_one_column_is_its_images(fitted, tmp_path):
    Image.fromarray(SUPPORT[0][0]).save(path := tmp_path / "a.png")
    assert fitted.predict(np.array([[path]] * 2)).tolist() == [SUPPORT[1][0]] * 2
    with pytest.raises(UserError, match="Give one column"):
        fitted.predict(np.array([[str(path), "cat"]]))


def test_folders_open_files_and_tensors_are_images_too(fitted, tmp_path):
    folder = write_classes(tmp_path / "examples", ["a", "b", "c"], 2)
    classifier, paths = clone(fitted).fit(folder), sorted(folder.glob("*/*"))
    images = [photo(kind, 9) for kind in range(3)]
    assert "".join(classifier.predict(folder)) == "aabbcc"
    with paths[2].open("rb") as file:
        for _ in range(2):
            assert "".join(classifier.predict([file, io.BytesIO(paths[4].read_bytes())])) == "bc"
        assert classifier.predict(file).tolist() == ["b"]
    planar, expected = np.stack(images).transpose(0, 3, 1, 2), classifier.predict_proba(images)
    np.testing.assert_array_equal(classifier.predict_proba(planar), expected)
    tensor = pytest.importorskip("torch").tensor(planar / 255, requires_grad=True)
    np.testing.assert_array_equal(classifier.predict_proba(tensor), expected)
    assert classifier.predict(tensor[1]).tolist() == ["b"]


def test_transform_needs_no_fit_and_serves_a_pipeline(fitted):
    vectors = clone(fitted).transform(QUERY[0])
    assert vectors.shape == (12, 32)
    np.testing.assert_array_equal(fitted.transform(QUERY[0]), vectors)
    assert make_pipeline(clone(fitted), NearestCentroid()).fit(*SUPPORT).score(*QUERY) == 1
    with pytest.raises(UserError, match="gone"):
        fitted.transform([QUERY[0][0], "gone.jpg"])


def test_a_photo_has_one_label_which_holds_until_it_is_forgotten(fitted):
    classifier, image = clone(fitted).fit(*SUPPORT), SUPPORT[0][0]
    classifier.partial_fit([image], [2])
    assert classifier._classifier.examples.labels == [0, 0, 1, 1, 1, 2, 2, 2, 2]
    assert classifier.predict_proba([image]).tolist() == [[0, 0, 1]]
    assert classifier.forget([image]).predict([image]).tolist() == [0]
    with pytest.raises(UserError, match="not among the examples"):
        classifier.forget([image])
    with pytest.warns(UserWarning, match="two labels at once"):
        classifier.partial_fit([image, image], [1, 2])
    assert classifier.forget(classes=[1])._classifier.examples.labels == [0, 0, 2, 2, 2]
    assert classifier.classes_.tolist() == [0, 2]


@pytest.mark.parametrize("head", [None, "protonet"])
def test_a_first_batch_may_be_of_one_class(fitted, head):
    classifier, (images, labels) = clone(fitted).set_params(head=head), SUPPORT
    classifier.partial_fit(images[3:4], labels[3:4], classes=np.arange(3))
    assert classifier.predict_proba(QUERY[0][:1]).tolist() == [[0, 1, 0]]
    assert classifier.partial_fit(images, labels).score(*QUERY) == 1


def test_one_class_finds_a_flaw_and_says_where(fitted, tmp_path):
    clone(fitted).fit(photos([12], noise=5)[0]).save(tmp_path / "good.fsl")
    classifier, good = FewShotClassifier.load(tmp_path / "good.fsl"), photos([10], 100, 5)[0]
    flawed = np.stack(good)
    flawed[:, 7:14, 14:21] = photo(1, 0)[:7, :7]
    assert classifier.anomaly(flawed).min() > classifier.anomaly(good).max()
    assert set(classifier.predict(flawed)) == {"unknown"}
    assert np.mean(classifier.predict(good) == "normal") > 0.7
    (answer,) = classifier._classifier.classify(flawed[:1], anomaly=True)
    assert divmod(answer.extras["anomaly"].argmax(), 4) == (1, 2)


@pytest.mark.parametrize("kept", [True, False])
def test_fine_tuning_is_kept_only_if_it_helps(fitted, monkeypatch, tmp_path, kept):
    """Each class is 50 patterns, which are too many for a linear classifier on this network."""
    monkeypatch.setattr(fine_tuning, "STEPS", 400 if kept else 20)
    monkeypatch.setattr(fine_tuning, "RATE", 0.01 * kept)
    monkeypatch.setattr(fine_tuning, "AUGMENT", Augment())
    (images, labels), (query, truth) = photos([4] * 100, 0, 5), photos([1] * 100, 9, 5)
    labels, truth = labels % 2, truth % 2
    plain = clone(fitted).fit(images, labels)
    tuned = clone(fitted).set_params(fine_tune=True).fit(images, labels)
    assert ("is kept" in tuned.fine_tuning_) == kept
    tuned.save(tmp_path / "tuned.fsl")
    loaded = FewShotClassifier.load(tmp_path / "tuned.fsl")
    gain = loaded.score(query, truth) - plain.score(query, truth)
    assert gain > 0.03 if kept else gain == 0
    assert (loaded._classifier.audit.guess >= 0).sum() == (100 if kept else 400)
