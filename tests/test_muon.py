"""Muon on stacks and on Gram matrices, against optax's, which takes one matrix at a time."""

import accelerators
import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fsl_jax.training.muon import muon

SHAPES = {  # tall, wide and square kernels, most of which share a width, and other parameters
    "first": (3, 3, 3, 32),
    "second": (3, 3, 32, 32),
    "shortcut": (1, 1, 32, 32),
    "narrow": (3, 3, 32, 8),
    "widening": (1, 1, 8, 48),
    "dense": (8, 5),
    "bias": (5,),
}
AXES = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
OPTAXS = optax.contrib.muon(
    optax.constant_schedule(0.1),
    weight_decay=0.05,
    consistent_rms=0.2,
    muon_weight_dimension_numbers=lambda tree: {
        name: AXES if len(SHAPES[name]) == 4 else None for name in tree
    },
)


def drawn(seed):
    """With singular values over three decades, as gradients have."""
    rng, values = np.random.default_rng(seed), {}
    for name, shape in SHAPES.items():
        mixing = rng.normal(size=(shape[-1],) * 2) * np.logspace(0, -3, shape[-1])[:, None]
        values[name] = (rng.normal(size=shape) @ mixing).astype("f")
    return values


def second_update(optimizer):
    @jax.jit
    def run(params):
        _, state = optimizer.update(drawn(1), optimizer.init(params), params)
        return optimizer.update(drawn(2), state, params)

    return run(drawn(0))


@pytest.mark.parametrize(
    ("accelerator", "dtype", "tolerance"),
    [(False, jnp.bfloat16, 0.01), (True, jnp.float32, 1e-3), (True, jnp.bfloat16, 0.15)],
)
def test_its_updates_and_state_are_optaxs(accelerator, dtype, tolerance, monkeypatch):
    if accelerator:
        accelerators.take_their_branches(monkeypatch)
    updates, state = second_update(muon(optax.constant_schedule(0.1), 0.05, dtype))
    expected, expected_state = second_update(OPTAXS)
    chex.assert_trees_all_close(state, expected_state)  # so stored runs resume
    for name, wanted in expected.items():
        assert np.linalg.norm(updates[name] - wanted) < tolerance * np.linalg.norm(wanted), name


def test_a_gradient_of_rank_one_or_of_zeros_stays_bounded():
    """Rounding gives a Gram matrix negative eigenvalues, which the iteration makes grow."""
    rng, optimizer = np.random.default_rng(0), muon(optax.constant_schedule(1.0), 0, jnp.float32)
    single = (rng.normal(size=(3, 3, 64, 1)) * rng.normal(size=640)).astype("f")
    gradients = {"single": single, "zeros": 0 * single}
    updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(gradients), gradients)
    assert not updates["zeros"].any()
    values = np.linalg.svd(updates["single"].reshape(-1, 640) / (0.2 * 640**0.5), compute_uv=False)
    assert 0.6 < values[0] < 1.2
    assert values[1] < 0.01
