"""A step and an evaluation are the same on any number of devices and processes."""

import math
import pickle

import chex
import jax
import numpy as np
import on_devices
import pytest
from jobs import job
from on_devices import CASES

LAYOUTS = [(1, 8), (2, 2)]  # processes, and the devices of each


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """(processes, devices) -> each process's outcome."""
    found = {}
    for count, devices in [(1, 1), *LAYOUTS]:
        files = [tmp_path_factory.mktemp("devices") / "outcome" for _ in range(count)]
        with job([[on_devices.__file__, file] for file in files], devices) as processes:
            for process in processes:
                process.finish()
        found[count, devices] = [pickle.loads(file.read_bytes()) for file in files]
        assert found[count, devices][0]["devices"] == count * devices
    return found


def test_steps_and_evaluation_do_not_depend_on_the_devices(outcomes, subtests):
    (alone,) = outcomes[1, 1]
    for layout in LAYOUTS:
        for case in CASES:
            with subtests.test(layout=layout, case=case):
                check_step([own[case] for own in outcomes[layout]], alone[case])
        with subtests.test(layout=layout, case="evaluation"):
            expected = alone["evaluation"]["accuracies"]
            assert expected.std() > 0
            for outcome in outcomes[layout]:
                np.testing.assert_array_equal(outcome["evaluation"]["accuracies"], expected)
        for case, images, patches in [
            ("pretrain", 10, 1),
            ("can", 50, 1),
            ("ssformers", 10, 5),
            ("evaluation", 49, 5),
        ]:
            with subtests.test("the work is divided", layout=layout, case=case):
                share = math.ceil(images / math.prod(layout))
                assert set(alone[case]["backbone_batches"]) == {images * patches}
                assert set(outcomes[layout][0][case]["backbone_batches"]) == {share * patches}


def check_step(processes, alone):
    chex.assert_tree_all_finite(alone["change"])
    for own in processes:
        assert own["compilations"] == alone["compilations"] == 1
        chex.assert_trees_all_close(own["metrics"], alone["metrics"], rtol=1e-4)
        # The changes, not the weights: beside those a wrong gradient could hide.
        chex.assert_trees_all_close(own["change"], alone["change"], rtol=1e-3, atol=1e-5)
    moved = jax.tree.map(lambda x: np.abs(x).max() > 1e-4, alone["change"]["encoder"])
    assert all(jax.tree.leaves(moved["params"]))
    assert any(jax.tree.leaves(moved["batch_stats"]))  # the blocks that MAML adapts keep theirs
    # pmap does not check that devices agree, and hands back the first one's values.
    for copies in zip(*(own["copies"] for own in processes), strict=True):
        first, *others = (copy for local in copies for copy in local)
        assert others and all(np.array_equal(first, other) for other in others)
