import jax
import numpy as np
import pytest
from PIL import Image

from fsl_jax.data.augment import CORRUPTIONS, ERASED_COLOUR, Augment, quarter_turns
from fsl_jax.ops.resample import resample, resize_matrix

IMAGE = np.random.default_rng(0).integers(1, 256, (20, 20, 3), np.uint8)
KEYS = jax.random.split(jax.random.key(0), 200)


def views(augment, size=20, image=IMAGE):
    return np.asarray(jax.jit(jax.vmap(lambda key: augment(image, key, size)))(KEYS))


@pytest.mark.parametrize("size", [5, 31])
def test_crop_and_resize_equals_pillow(size):
    rng = np.random.default_rng(size)
    for _ in range(10):
        (top, bottom), (left, right) = (np.sort(rng.choice(21, 2, replace=False)) for _ in "yx")
        crop = Image.fromarray(IMAGE[top:bottom, left:right])
        expected = np.asarray(crop.resize((size, size), Image.Resampling.BILINEAR))
        rows, columns = resize_matrix(top, bottom, 20, size), resize_matrix(left, right, 20, size)
        np.testing.assert_allclose(resample(np.float32(IMAGE), rows, columns), expected, atol=1.01)


def test_no_augmentation_is_the_identity():
    assert (views(Augment()) == IMAGE).all()


def test_half_of_the_views_are_mirrored():
    flipped = views(Augment(flip=True))
    mirrored = (flipped == IMAGE[:, ::-1]).all((1, 2, 3))
    assert 70 < mirrored.sum() < 130
    assert (flipped[~mirrored] == IMAGE).all()


def test_shifts_reach_the_whole_padding():
    black_rows = (views(Augment(shift=0.1)) == 0).all((2, 3))
    assert set(black_rows[:, :5].sum(1)) == set(black_rows[:, -5:].sum(1)) == {0, 1, 2}


def test_erasing_has_its_chance_and_area():
    area = (views(Augment(erase=0.5)) == ERASED_COLOUR).all(-1).mean((1, 2))
    assert 70 < (area > 0).sum() < 130
    assert 0.3 < area.max() < 0.46


def test_crops_and_jitter_vary_and_stay_in_range():
    changed = views(Augment(min_area=0.08, jitter=0.4), 12)
    assert changed.shape == (200, 12, 12, 3)
    assert changed.min() >= 0 and changed.max() <= 255
    assert len(np.unique(changed, axis=0)) == 200
    flat = views(Augment(min_area=0.08), 12, np.full_like(IMAGE, 77))
    np.testing.assert_allclose(flat, 77, atol=1e-3)


def test_quarter_turns():
    for turns in range(4):
        np.testing.assert_array_equal(quarter_turns(IMAGE, turns), np.rot90(IMAGE, turns))


def test_corruptions():
    def corrupt(name):
        return views(lambda image, key, _: CORRUPTIONS[name](np.float32(image), key))

    assert (corrupt("pepper") == 0).all(-1).mean() == pytest.approx(0.01, abs=0.002)
    assert corrupt("blur").std() < 0.7 * IMAGE.std()
    assert corrupt("blur").mean() == pytest.approx(IMAGE.mean(), abs=1)
    darkest = corrupt("jitter").mean((1, 2, 3)).min()
    assert darkest == pytest.approx(0.2 * IMAGE.mean(), rel=0.15)
