import accelerators
import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fsl_jax.layers import BatchNorm, Conv, Dense, cpu_convolution, drop_block, max_pool
from fsl_jax.types import Training

KEYS = jax.random.split(jax.random.key(0), 4)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype("f") for shape in shapes]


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


@pytest.mark.parametrize("training", [None, Training(KEYS)])
def test_pooling_inside_batch_norm_equals_pooling_after_it(training):
    x, bias = normal((4, 5, 6, 4), (4,))
    variables = BatchNorm().init(KEYS[0], x, None)
    params = {"scale": np.float32([2, -1, 0.5, -3]), "bias": bias}

    def loss(params, x, inside):
        y, _ = BatchNorm(pool=inside).apply(
            variables | {"params": params}, x, training, mutable=True
        )
        return jnp.sin(y if inside else nn.max_pool(y, (2, 2), (2, 2))).sum()

    gradients = jax.jit(jax.value_and_grad(loss, (0, 1)), static_argnums=2)
    chex.assert_trees_all_close(gradients(params, x, True), gradients(params, x, False), atol=1e-4)


def convolution_and_gradients(x, kernel, dtype):
    def loss(x, kernel):
        y = Conv(kernel.shape[-1], dtype=dtype).apply({"params": {"kernel": kernel}}, x)
        assert y.dtype == jnp.float32
        return (y * np.cos(np.arange(y.size)).reshape(y.shape)).sum(), y

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(x, kernel)


@pytest.mark.parametrize("branch", ["cpu", "large on a cpu", "accelerator"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.01)])
@pytest.mark.parametrize("channels", [3, 9])
def test_every_branch_of_the_convolution_is_flaxs(channels, dtype, tolerance, branch, monkeypatch):
    images = len(branch)  # a shape of its own, for which JAX has kept no other branch's trace
    x, kernel = normal((images, 5, 4, channels), (3, 3, channels, 10))
    layer = nn.Conv(10, (3, 3), use_bias=False)
    y, back = jax.vjp(lambda x, kernel: layer.apply({"params": {"kernel": kernel}}, x), x, kernel)
    expected = back(np.cos(np.arange(y.size, dtype="f")).reshape(y.shape)), y

    shifted, shifts = [], cpu_convolution._shifts
    monkeypatch.setattr(
        cpu_convolution, "_shifts", lambda *a, **k: shifted.append(1) or shifts(*a, **k)
    )
    if branch == "large on a cpu":
        monkeypatch.setattr(cpu_convolution, "MOST_VALUES", y.size - 1)
    if branch == "accelerator":
        accelerators.take_their_branches(monkeypatch)
    found = convolution_and_gradients(x, kernel, dtype)
    assert bool(shifted) == (branch == "cpu")
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize("channels", [3, 9])
def test_the_convolution_takes_an_inner_gradient_step_under_vmap(channels):
    """As second-order MAML does: each episode adapts the kernel, and the outer gradient follows."""
    episodes, kernel = normal((2, 2, 4, 4, channels), (3, 3, channels, 8))

    def outer_gradient(convolve):
        def loss(kernel, x):
            return jnp.sin(convolve(x, kernel)).mean()

        def adapted_loss(kernel, x):
            return loss(kernel - jax.grad(loss)(kernel, x), x[::-1] ** 2)

        mapped = jax.vmap(adapted_loss, (None, 0))
        return jax.jit(jax.grad(lambda *both: mapped(*both).sum(), (0, 1)))(kernel / 5, episodes)

    ours, xla = map(outer_gradient, (cpu_convolution.conv3x3, cpu_convolution.by_xla))
    chex.assert_trees_all_close(ours, xla, atol=1e-5)


@pytest.mark.parametrize("accelerator", [False, True])
def test_dense_rounds_its_operands_and_nothing_else(accelerator, monkeypatch):
    if accelerator:
        accelerators.take_their_branches(monkeypatch)
    x, kernel, bias = normal((3, 7, 32), (32, 5), (5,))
    variables = {"params": {"kernel": kernel, "bias": bias}}
    exact, fast = (jax.jit(Dense(5, d).apply)(variables, x) for d in (jnp.float32, jnp.bfloat16))
    np.testing.assert_allclose(exact, x @ kernel + bias, atol=1e-5)
    assert fast.dtype == jnp.float32
    assert 1e-3 < np.abs(fast - exact).max() < 0.1


def test_max_pool_equals_flax_on_odd_sizes():
    (x,) = normal((2, 7, 5, 3))
    pools = max_pool, lambda x: nn.max_pool(x, (2, 2), (2, 2))
    np.testing.assert_array_equal(*(pool(x) for pool in pools))
    ours, flax = (
        jax.jit(jax.value_and_grad(lambda x, pool=pool: (pool(x) ** 3).sum()))(x) for pool in pools
    )
    chex.assert_trees_all_close(ours, flax, rtol=1e-5)


def test_one_of_tied_values_gets_a_pools_gradient():
    """bfloat16 has so few values that ties are common."""
    x = jnp.round(normal((2, 8, 8, 3))[0]).astype(jnp.bfloat16)
    gradient = jax.jit(jax.grad(lambda x: max_pool(x).astype(float).sum()))(x).astype(float)
    assert set(np.unique(gradient)) == {0, 1}
    np.testing.assert_array_equal(gradient.reshape(2, 4, 2, 4, 2, 3).sum((2, 4)), 1)
    assert (gradient * x).sum() == max_pool(x).astype(float).sum()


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
