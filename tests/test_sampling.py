import collections
import itertools

import jax
import numpy as np
import pytest

from fsl_jax.data import sampling
from fsl_jax.data.sampling import Task
from fsl_jax.data.table import class_index

KEY = jax.random.PRNGKey(0)
COUNTS = np.array([30, 25, 40, 25, 60, 33, 28])
OWNER = np.repeat(np.arange(len(COUNTS)), COUNTS)


def draw(task, count, first=0, fraction=1.0):
    return next(sampling.episodes(KEY, class_index(COUNTS, fraction), task, count, first))


def test_every_ordered_sample_is_equally_likely():
    samples = np.asarray(sampling.without_replacement(KEY, np.full(24_000, 4), 3))
    counts = collections.Counter(map(tuple, samples.tolist()))
    assert set(counts) == set(itertools.permutations(range(4), 3))
    assert all(abs(count - 1000) < 130 for count in counts.values())  # four standard deviations


@pytest.mark.parametrize(
    "task", [Task(5, 5, 5), Task(3, 2, 2, dirichlet=2.0), Task(3, 1, 4, unlabeled=6, distractors=2)]
)
def test_episodes_hold_what_they_claim(task):
    fraction = 0.4
    index = class_index(COUNTS, fraction)
    for rows, labels, classes in zip(*draw(task, 200, fraction=fraction), strict=True):
        support, query, unlabeled = task.unpack(rows)
        assert len(set(rows)) == task.images
        assert len(set(classes)) == task.ways
        assert (OWNER[support] == classes[:, None]).all()
        assert (OWNER[query] == classes[labels]).all()
        has_label = rows - index.starts[OWNER[rows]] < index.labeled[OWNER[rows]]
        assert has_label.tolist() == [True] * (support.size + query.size) + [False] * len(unlabeled)
        assert len(set(OWNER[unlabeled]) - set(classes)) == task.distractors


def test_dirichlet_queries_have_the_dirichlet_multinomial_variance():
    labels = draw(Task(3, 2, 2, dirichlet=2.0), 4000).labels
    in_first_class = (labels == 0).sum(1)
    assert in_first_class.mean() == pytest.approx(2, abs=0.1)
    assert in_first_class.var() == pytest.approx(6 * (2 / 9) * (6 + 6) / (1 + 6), rel=0.1)


def test_an_episode_depends_on_its_number_alone():
    task, index = Task(5, 5, 5), class_index(COUNTS)
    whole = draw(task, 1400).rows
    in_sevens = [e.rows for e in itertools.islice(sampling.episodes(KEY, index, task, 7), 200)]
    np.testing.assert_array_equal(np.concatenate(in_sevens), whole)
    np.testing.assert_array_equal(draw(task, 10, first=1020).rows, whole[1020:1030])
    assert len(np.unique(whole, axis=0)) == len(whole)


def test_batches_cover_an_epoch_and_resume():
    rows = np.arange(100, 123)

    def take(first, count):
        return np.stack(
            list(itertools.islice(sampling.shuffled_batches(KEY, rows, 5, first), count))
        )

    batches = take(0, 12)
    assert len(np.unique(batches[:4])) == 20
    assert not np.array_equal(batches[:4], batches[4:8])
    np.testing.assert_array_equal(take(6, 6), batches[6:])
