import jax
import numpy as np
import pytest
from helpers import FLOAT32, TINY

from fsl_jax import heads
from fsl_jax.config import checks, loading
from fsl_jax.data import sampling
from fsl_jax.data.sampling import Task
from fsl_jax.data.table import Split
from fsl_jax.evaluation.episodes import Protocol, outcomes
from fsl_jax.model import building
from fsl_jax.types import Bound, Support


@pytest.mark.parametrize("method", ["ssformers", "can"])
def test_cached_features_give_what_embedding_each_episode_gives(method):
    rng = np.random.default_rng(0)
    counts = np.array([9, 12, 8, 10, 11])
    images = np.repeat(rng.uniform(90, 110, (5, 1, 1, 3)), counts, 0)
    images = np.uint8(images + rng.uniform(-60, 60, (50, 8, 8, 3)))
    split = Split("test", images, tuple("abcde"), counts)
    model = building.build(checks.settings(loading.load(f"configs/{method}.py", TINY | FLOAT32)), 3)
    weights = model.init(jax.random.PRNGKey(0))
    task = Task(4, 2, 3)

    @jax.jit
    def afresh(images):
        support, query, _ = task.unpack(model.encoder.apply(weights["encoder"], images))
        head = model.head.bind(weights["head"])
        logits, extras = heads.score(head, Support.full(support), query)
        return logits.argmax(-1), extras.get("kept", 1.0)

    episodes = next(sampling.episodes(jax.random.PRNGKey(7), split.index(), task, 30))
    guesses, kept = zip(*(afresh(images[rows]) for rows in episodes.rows), strict=True)
    expected = 100 * (np.array(guesses) == episodes.labels).mean(1)
    assert len(set(expected)) > 2
    encoder, head = Bound(model.encoder, weights["encoder"]), Bound(model.head, weights["head"])
    ((outcome,),) = outcomes(encoder, [head], split, Protocol((task,), 30, seed=7))
    np.testing.assert_allclose(outcome.accuracies, expected)
    assert outcome.kept == pytest.approx(np.mean(kept))
