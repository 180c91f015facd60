import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fsl_jax.backbones import BACKBONES
from fsl_jax.types import Training

KEYS = jax.random.split(jax.random.key(0), 4)
EXPECTED = {  # parameters, and the map of an 84-pixel image
    "conv4": (112_832, (5, 5, 64)),
    "conv4_bare": (112_704, (8, 8, 64)),
    "conv4_leaky": (112_832, (5, 5, 64)),
    "conv4_max": (112_832, (5, 5, 64)),
    "resnet10": (4_215_136, (10, 10, 1024)),
    "resnet12": (12_424_320, (5, 5, 640)),
    "resnet12_strided": (8_037_696, (6, 6, 512)),
    "resnet18": (11_168_832, (11, 11, 512)),
    "wrn28_10": (36_472_784, (21, 21, 640)),
}


@pytest.mark.parametrize("name", BACKBONES)
def test_published_sizes(name):
    images = jnp.zeros((1, 84, 84, 3))
    features, variables = jax.eval_shape(BACKBONES[name]().init_with_output, KEYS[0], images)
    parameters = sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))
    assert (parameters, getattr(features, "map", features).shape[1:]) == EXPECTED[name]


def test_remat_changes_nothing_and_bfloat16_little():
    images = np.random.default_rng(0).normal(size=(4, 8, 8, 3)).astype("float32")
    plain = BACKBONES["conv4"](widths=(8, 8, 8, 8), pools=1)
    variables = jax.jit(plain.init)(KEYS[0], images)

    def gradient(backbone):
        def loss(params):
            own = variables | {"params": params}
            features, _ = backbone.apply(own, images, Training(KEYS), mutable=True)
            return (features.astype(jnp.float32).mean((1, 2)) ** 2).sum()

        return jax.jit(jax.value_and_grad(loss))(variables["params"])

    expected = gradient(plain)
    chex.assert_trees_all_close(gradient(plain.clone(remat=True)), expected, atol=1e-4)
    loss, gradients = gradient(plain.clone(dtype=jnp.bfloat16))
    assert 0 < abs(loss / expected[0] - 1) < 0.02
    chex.assert_trees_all_equal_dtypes(gradients, expected[1])


@pytest.mark.parametrize("name", [name for name in BACKBONES if not name.startswith("conv4_")])
def test_forward_and_reverse_derivatives_agree(name):
    backbone, rng = BACKBONES[name](widths=(8, 8, 8, 8), pools=2), np.random.default_rng(0)
    images = rng.normal(size=(4, 4, 4, 3)).astype("f")
    shapes = jax.eval_shape(backbone.init, KEYS[0], images)
    variables = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype("f"), shapes)
    direction = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f"), shapes["params"])

    def loss(params):
        own = variables | {"params": params}
        return jnp.sin(backbone.apply(own, images, Training(KEYS), mutable=True)[0]).mean()

    _, forward = jax.jit(lambda p: jax.jvp(loss, (p,), (direction,)))(variables["params"])
    reverse = optax.tree.vdot(jax.jit(jax.grad(loss))(variables["params"]), direction)
    assert abs(forward) > 1e-3
    assert float(forward) == pytest.approx(float(reverse), rel=1e-3)
