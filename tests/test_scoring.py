"""Balance, confidence and limits of a classifier, on made-up features."""

from dataclasses import replace

import numpy as np
import pytest
from clusters import clusters, probabilities

from fsl_jax.classifier import calibration, rounds


@pytest.mark.parametrize("auto", [False, True])
def test_leave_one_out_never_sees_the_example(network, auto):
    classifier = clusters(network, [30] * 4, seed=0, spread=1000, auto=auto)[0]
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


@pytest.mark.parametrize("head", ["ridge", "tim", "pt_map", "alpha_tim"])
def test_transduction_gains_on_even_classes_and_does_no_harm_on_skewed_ones(network, head):
    def accuracies(shares):
        found = []
        for seed in range(6):
            draw = {
                "counts": [2] * 5,
                "seed": seed,
                "spread": 1.3,
                "queries": 100,
                "shares": shares,
            }
            classifier, query, truth = clusters(network, **draw)
            alone = probabilities(classifier, query)
            classifier = clusters(network.changed({"head.name": head}), **draw)[0]
            together = probabilities(classifier, query, together=True)
            found.append([np.mean(own.argmax(1) == truth) for own in (alone, together)])
        return np.mean(found, 0)

    for shares, gain in (([1] * 5, 0.02), ([16, 1, 1, 1, 1], -0.01), ([1, 0, 0, 0, 0], -0.01)):
        alone, together = accuracies(shares)
        assert together > alone + gain, shares


@pytest.mark.parametrize("head", ["ridge", "auto"])
def test_a_thousand_classes(network, head):
    classifier, query, truth = clusters(network, [1, 2] * 500, 0, 0.2, 3, auto=head == "auto")
    np.testing.assert_array_equal(probabilities(classifier, query).argmax(1), truth)
    assert classifier.leave_one_out_accuracy > 0.99


def test_an_audit_of_many_classes_holds_few_logits_and_finds_the_same(network, monkeypatch):
    whole = clusters(network, [5] * 60, 0, spread=1.5)[0].audit
    sizes, log_softmax = [], calibration.log_softmax
    monkeypatch.setattr(calibration, "MOST_LOGITS", 6000)
    monkeypatch.setattr(
        calibration, "log_softmax", lambda x: sizes.append(x.size) or log_softmax(x)
    )
    in_parts = clusters(network, [5] * 60, 0, spread=1.5)[0].audit
    assert max(sizes) <= 6000
    np.testing.assert_array_equal(in_parts.guess, whole.guess)
    np.testing.assert_allclose(in_parts.own_probability, whole.own_probability, atol=0.1)


def level_rounds(counts):
    """Each class's examples, and the rows that the rounds use of it."""
    members = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
    rows = rounds.rounds(members)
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
    assert len(used) == rounds.MOST_TOKENS // 64


def test_the_last_example_of_a_large_class_counts(network):
    classifier, query, _ = clusters(network, [1, 100], 0)
    tokens = classifier.examples.tokens.copy()
    tokens[-1] *= -1
    other = replace(
        classifier,
        examples=replace(classifier.examples, tokens=tokens),
        stored=(None, classifier.audit),
    )
    assert np.abs(probabilities(other, query) - probabilities(classifier, query)).max() > 1e-3


@pytest.mark.parametrize(("room", "fits"), [(2**30, 3), (0, 3 * 8)])
def test_a_support_is_fitted_once_if_there_is_room(network, monkeypatch, room, fits):
    classifier, query, _ = clusters(network, [2, 6], 0)  # 3 rounds, and 4 calls for the queries
    assert classifier.audit
    calls, fit = [], rounds._fit
    monkeypatch.setattr(rounds, "MOST_FITTED_BYTES", room)
    monkeypatch.setattr(rounds, "_fit", lambda *a: calls.append(a) or fit(*a))
    np.testing.assert_array_equal(*(probabilities(classifier, query) for _ in range(2)))
    assert len(calls) == fits
