"""A step on several batches."""

import itertools

import chex
import jax
import numpy as np
import on_devices
from on_devices import SPLIT

from fsl_jax.data.feed import Feed
from fsl_jax.runtime import parallel
from fsl_jax.training import step

PLAIN = {"train.augment.flip": False, "train.augment.jitter": 0, "train.augment.shift": 0}
PLAIN |= {"train.augment.min_area": 1, "train.augment.erase": 0, "train.episodes_per_step": 1}


def steps_from_the_start(accumulate, count):
    """The weights and the loss after each of the first batches, if it were the first."""
    objective, start = on_devices.set_up("can", PLAIN | {"train.accumulate": accumulate})
    take_step = step.make_step(objective)
    batches = step.batches(objective, Feed(SPLIT.images, np.inf), start.key, 0)
    for batch in itertools.islice(batches, count):
        state, metrics = take_step(parallel.replicate(jax.tree.map(np.array, start)), batch)
        yield jax.device_get((state.weights, metrics["loss"]))


def test_under_sgd_it_is_the_mean_of_the_batches_own_steps():
    (together,), alone = steps_from_the_start(3, 1), list(steps_from_the_start(1, 3))
    assert np.ptp([loss for _, loss in alone]) > 1e-3
    expected = jax.tree.map(lambda *values: np.mean(values, 0), *alone)
    chex.assert_trees_all_close(together, expected, rtol=1e-4, atol=1e-6)


def test_a_resumed_stage_draws_the_batches_that_were_next():
    objective, start = on_devices.set_up("can", {"train.accumulate": 3})
    from_start, resumed = (step.draws(objective, start.key, first) for first in (0, 2))
    np.testing.assert_array_equal(next(itertools.islice(from_start, 6, None))[0], next(resumed)[0])
