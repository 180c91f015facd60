"""Simulated tests, whose true accuracy is known, fall within their intervals."""

import numpy as np
import pytest

from fsl_jax.evaluation.intervals import Tally, mean_and_interval

WAYS, WIDTH = 5, 12
CENTRES = np.random.default_rng(0).normal(0, 0.4, (10, WIDTH))


def simulated(rng, classes, per_class, shots, episodes):
    """Nearest means on Gaussian classes: the outcomes on all of the features, and on half."""
    features = rng.normal(np.repeat(CENTRES[:classes], per_class, 0)).astype("f")
    labels = np.arange(WAYS * 15) // 15
    chosen = rng.random((episodes, classes)).argsort()[:, :WAYS, None]
    rows = chosen * per_class + rng.random((episodes, WAYS, per_class)).argsort()[..., : shots + 15]
    support, query = rows[..., :shots], rows[..., shots:].reshape(episodes, -1)
    for x in (features, features[:, : WIDTH // 2]):
        means = x[support].mean(2).swapaxes(1, 2)
        guess = (x[query] @ means - (means**2).sum(1, keepdims=True) / 2).argmax(2)
        tally = Tally(np.full(classes, per_class), shots)
        tally.add(support, query, guess == labels)
        yield tally.outcome()


def coverage(summaries):
    """Of the mean over all draws of the images: by the papers' interval, and by the wider one."""
    means, *halves = np.transpose(summaries)
    return [np.mean(abs(means - means.mean()) < half) for half in halves]


@pytest.mark.parametrize(
    ("classes", "per_class", "shots", "episodes"),
    [(5, 20, 1, 300), (5, 20, 5, 300), (10, 60, 5, 200), (5, 20, 1, 20)],
)
def test_the_interval_covers_other_draws_of_the_images(classes, per_class, shots, episodes):
    rng = np.random.default_rng(1)
    draws = [list(simulated(rng, classes, per_class, shots, episodes)) for _ in range(250)]
    for summaries in ([a.summary() for a, _ in draws], [a.minus(b).summary() for a, b in draws]):
        papers, ours = coverage(summaries)
        assert papers < 0.9 <= ours
        means, _, halves = np.transpose(summaries)
        assert halves.mean() < 1.4 * 1.96 * means.std()  # and is not needlessly wide


def test_the_papers_interval_covers_the_mean_of_the_episodes_95_times_in_100():
    samples = np.random.default_rng(0).normal(60, 10, (2000, 200))
    covered = [abs(mean - 60) < half for mean, half in map(mean_and_interval, samples)]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize("seed", range(8))
def test_unlabelled_images_never_narrow_the_interval(seed):
    rng = np.random.default_rng(seed)
    support, query = rng.integers(0, 40, (200, 5)), rng.integers(0, 40, (200, 15))
    hits, widths = rng.random(query.shape) < query / 40, []
    for unlabeled in (None, rng.integers(40, 100, (200, 50))):
        tally = Tally(np.array([100]), 5)
        tally.add(support, query, hits, unlabeled)
        widths.append(tally.outcome().summary()[2])
    assert widths[1] >= widths[0]
