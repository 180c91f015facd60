import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fsl_jax.backbones import BACKBONES
from fsl_jax.convolution import conv3x3
from fsl_jax.layers import BatchNorm, drop_block, max_pool
from fsl_jax.types import Training

KEYS = jax.random.split(jax.random.key(0), 4)
EXPECTED = {  # parameters, and the map of an 84-pixel image
    "conv4": (112_832, (5, 5, 64)),
    "resnet12": (12_424_320, (5, 5, 640)),
    "resnet12_strided": (8_037_696, (6, 6, 512)),
}


@pytest.mark.parametrize("name", BACKBONES)
def test_published_sizes(name):
    images = jnp.zeros((1, 84, 84, 3))
    features, variables = jax.eval_shape(BACKBONES[name]().init_with_output, KEYS[0], images)
    parameters = sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))
    assert (parameters, features.map.shape[1:]) == EXPECTED[name]


def test_remat_changes_nothing_and_bfloat16_little():
    images = np.random.default_rng(0).normal(size=(4, 8, 8, 3)).astype("float32")
    plain = BACKBONES["conv4"](widths=(8, 8), pools=1)
    variables = jax.jit(plain.init)(KEYS[0], images)

    def gradient(backbone):
        def loss(params):
            own = variables | {"params": params}
            features, _ = backbone.apply(own, images, Training(KEYS), mutable=True)
            assert features.vector.dtype == jnp.float32
            return (features.vector**2).sum()

        return jax.jit(jax.value_and_grad(loss))(variables["params"])

    expected = gradient(plain)
    chex.assert_trees_all_close(gradient(plain.clone(remat=True)), expected, atol=1e-4)
    loss, gradients = gradient(plain.clone(dtype=jnp.bfloat16))
    assert 0 < abs(loss / expected[0] - 1) < 0.02
    chex.assert_trees_all_equal_dtypes(gradients, expected[1])


def test_batch_norm_leaves_padding_out_and_tracks_as_pytorch_does():
    x = np.random.default_rng(0).normal(2, 3, (4, 5, 2)).astype("float32")
    variables = BatchNorm().init(KEYS[0], x, None)
    training = Training(KEYS, real=np.array([True, True, True, False]))
    y, new = BatchNorm().apply(variables, x, training, mutable="batch_stats")
    real = x[:3].reshape(-1, 2)
    np.testing.assert_allclose(y[:3], (x[:3] - real.mean(0)) / real.std(0), atol=1e-4)
    np.testing.assert_allclose(new["batch_stats"]["mean"], 0.1 * real.mean(0), rtol=1e-5)
    np.testing.assert_allclose(
        new["batch_stats"]["var"], 0.9 + 0.1 * real.var(0, ddof=1), rtol=1e-5
    )


@pytest.mark.parametrize("channels", [3, 9])
def test_the_convolutions_own_gradient_equals_xlas(channels):
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=s).astype("f") for s in ((2, 5, 4, channels), (3, 3, channels, 6)))
    ours, xla = (
        jax.jit(jax.grad(lambda x, kernel, f=f: jnp.sin(f(x, kernel)).sum(), (0, 1)))(x, kernel)
        for f in (conv3x3, conv3x3.fun)
    )
    chex.assert_trees_all_close(ours, xla, atol=1e-4)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_max_pool_equals_flax_on_odd_sizes(on_cpu, monkeypatch):
    monkeypatch.setattr("fsl_jax.runtime.on_cpu", lambda: on_cpu)
    x = np.random.default_rng(0).normal(size=(2, 7, 5, 3)).astype("float32")
    ours, flax = (
        jax.jit(jax.value_and_grad(lambda x, pool=pool: (pool(x) ** 3).sum()))(x)
        for pool in (max_pool, lambda x: nn.max_pool(x, (2, 2), (2, 2)))
    )
    chex.assert_trees_all_close(ours, flax, rtol=1e-5)


@pytest.mark.parametrize(("side", "size"), [(10, 1), (10, 5), (4, 5)])
def test_drop_block_drops_whole_squares_and_keeps_the_mean(side, size):
    y = np.asarray(
        jax.jit(drop_block, static_argnums=3)(jnp.ones((4, side, side, 256)), KEYS, 0.1, size)
    )
    dropped = y == 0
    assert dropped.mean() == pytest.approx(0.1, abs=0.025)
    np.testing.assert_allclose(y.mean((1, 2, 3)), 1, rtol=1e-4)
    size = min(size, side)
    squares = np.lib.stride_tricks.sliding_window_view(dropped, (size, size), (1, 2)).all((-1, -2))
    covered = np.zeros_like(dropped)
    for image, top, left, channel in zip(*np.nonzero(squares), strict=True):
        covered[image, top : top + size, left : left + size, channel] = True
    np.testing.assert_array_equal(covered, dropped)
