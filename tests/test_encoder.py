"""The views of an image that the encoder takes: its mirror image, and patches of any overlap."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from fsl_jax import experiment
from fsl_jax.evaluation import results
from fsl_jax.model.encoder import Encoder
from fsl_jax.model.patches import patch_pyramid
from fsl_jax.types import Training
from fsl_jax.workdir import Workdir, export

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)


class Lopsided(nn.Module):
    @nn.compact
    def __call__(self, x, training=None):
        return nn.relu(nn.Conv(4, (3, 3))(x))


def encoders(kind, **options):
    plain = Encoder(Lopsided(), kind, size=8, grids=(2, 1), flip_patches=False, **options)
    variables = plain.init(jax.random.key(0), IMAGES)
    return plain.bind(variables), plain.clone(mirror=True).bind(variables)


@pytest.mark.parametrize(
    ("kind", "mirrored_places"),
    [
        ("vector", [0]),
        ("map", np.arange(64).reshape(8, 8)[:, ::-1].ravel()),
        ("pyramid", [1, 0, 3, 2, 4]),
    ],
)
def test_mirror_averages_each_token_with_that_of_the_same_place(kind, mirrored_places):
    plain, both = encoders(kind)
    own, other = plain(IMAGES), plain(IMAGES[:, :, ::-1])[:, np.array(mirrored_places)]
    assert np.abs(own - other).max() > 0.01
    np.testing.assert_allclose(both(IMAGES), (own + other) / 2, atol=1e-5)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_backbone_that_trains_sees_one_view(frozen):
    plain, both = encoders("vector", frozen=frozen)
    tokens = both(IMAGES, Training(jax.random.split(jax.random.key(0), 3)))
    np.testing.assert_allclose(tokens, (both if frozen else plain)(IMAGES), atol=1e-6)


def test_at_a_ratio_of_one_the_patches_tile_the_image():
    patches = patch_pyramid(np.float32(IMAGES[0]), None, (2,), 4, ratio=1)
    tiled = patches.reshape(2, 2, 4, 4, 3).swapaxes(1, 2).reshape(8, 8, 3)
    np.testing.assert_allclose(tiled, IMAGES[0], atol=1e-3)


def test_each_view_has_a_row_that_names_it(finished_run, tmp_path):
    export.write(finished_run("ssformers"), tmp_path)
    experiment.retest_all(tmp_path, [{"features.mirror": True}, {"features.patch_ratio": 1}, {}])
    rows = results.read(Workdir(tmp_path))
    views = [(row["features"].get("mirror"), row["features"].get("patch_ratio")) for row in rows]
    assert views == [(None, None), (True, None), (None, 1)]
    assert len({(row["accuracy"], row["kept"]) for row in rows}) == 3
