import accelerators
import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fsl_jax.layers import BatchNorm, Conv, Dense, cpu_convolution, drop_block, max_pool, winograd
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


def flaxs_convolution_and_gradients(x, kernel):
    layer = nn.Conv(kernel.shape[-1], (3, 3), use_bias=False)
    y, back = jax.vjp(lambda x, kernel: layer.apply({"params": {"kernel": kernel}}, x), x, kernel)
    return back(np.cos(np.arange(y.size)).astype("f").reshape(y.shape)), y


def assert_near(found, expected, tolerance):
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max())


def spy(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(a) or function(*a, **k))
    return calls


@pytest.fixture
def winograd_for_any_size(monkeypatch):
    for least in ("LEAST_CHANNELS", "LEAST_PIXELS", "LEAST_PRODUCTS"):
        monkeypatch.setattr(cpu_convolution, least, 0)


@pytest.mark.parametrize("branch", ["cpu", "in chunks", "accelerator"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.01)])
@pytest.mark.parametrize("channels", [3, 9])
def test_every_branch_of_the_convolution_is_flaxs(channels, dtype, tolerance, branch, monkeypatch):
    images = len(branch)  # a shape of its own, for which JAX has kept no other branch's trace
    x, kernel = normal((images, 5, 4, channels), (3, 3, channels, 10))
    expected = flaxs_convolution_and_gradients(x, kernel)

    products = spy(monkeypatch, cpu_convolution, "_gradient_by_shifts")
    if branch == "in chunks":
        monkeypatch.setattr(cpu_convolution, "CHUNK_VALUES", 2 * 5 * 4 * 10)
    if branch == "accelerator":
        accelerators.take_their_branches(monkeypatch)
    assert_near(convolution_and_gradients(x, kernel, dtype), expected, tolerance)
    at_once = [len(x) for x, _ in products[-1:]]
    assert at_once == {"cpu": [images], "in chunks": [2], "accelerator": []}[branch]


@pytest.mark.parametrize(
    ("height", "width", "tile"), [(2, 1, 2), (6, 5, 3), (4, 4, 4), (7, 11, 4), (21, 21, 3)]
)
def test_winograds_convolution_is_flaxs(height, width, tile, winograd_for_any_size, monkeypatch):
    x, kernel = normal((7, height, width, 6), (3, 3, 6, 10))
    monkeypatch.setattr(cpu_convolution, "CHUNK_VALUES", 3 * height * width * 10)  # 3 + 3 + 1
    calls = spy(monkeypatch, winograd, "transformed_kernel")
    found = convolution_and_gradients(x, kernel, jnp.float32)
    assert_near(found, flaxs_convolution_and_gradients(x, kernel), 1e-5)
    assert {m for _, m in calls} == {tile}


def test_a_full_size_layer_takes_winograds_algorithm_at_float32s_precision(monkeypatch):
    x, kernel = normal((4, 8, 8, 320), (3, 3, 320, 320))
    x = np.maximum(x, 0)  # as after a ReLU, where the transforms cancel most
    calls = spy(monkeypatch, winograd, "convolve")
    found = convolution_and_gradients(x, kernel, jnp.float32)
    assert_near(found, flaxs_convolution_and_gradients(x, kernel), 1e-5)
    assert calls


@pytest.mark.parametrize("stride", [1, 2])
def test_a_one_by_one_convolution_is_xlas(stride):
    x, kernel = normal((2, 5, 4, 3), (1, 1, 3, 6))
    found = Conv(6, 1, stride).apply({"params": {"kernel": kernel}}, x)
    np.testing.assert_allclose(found, cpu_convolution.by_xla(x, kernel, stride), atol=1e-5)


@pytest.mark.parametrize("channels", [3, 9, 10])
def test_the_convolution_takes_an_inner_gradient_step_under_vmap(channels, request):
    """As second-order MAML does: each episode adapts the kernel, and the outer gradient follows."""
    if channels == 10:
        request.getfixturevalue("winograd_for_any_size")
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
