"""Our heads against easyfsl 1.5.0's outputs, which reference/make_easyfsl.py stored."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict
from scipy.special import log_softmax

from fsl_jax import heads
from fsl_jax.types import Support

with np.load(Path(__file__).parent / "reference" / "easyfsl.npz") as stored:
    CASES = unflatten_dict(dict(stored), sep="/")


@pytest.mark.parametrize("case", CASES)
def test_head_gives_easyfsls_probabilities(case):
    stored = CASES[case]
    head = heads.build(**json.loads(stored["head"].item())).bind(stored.get("variables", {}))
    score = jax.jit(lambda *episode: heads.score(head, *episode).logits)
    ours = log_softmax(score(Support.full(stored["support"]), stored["query"]), -1)
    theirs = log_softmax(stored["logits"], -1)
    assert np.ptp(theirs, axis=0).min() > 0.02, "the reference must tell the queries apart"
    # easyfsl's Matching adds 1e-6 to a probability, and its PT-MAP to a feature.
    tolerance = 2e-3 if case.startswith(("matching", "pt_map")) else 1e-4
    np.testing.assert_allclose(ours, theirs, atol=tolerance)
