"""Photos set into larger pictures, to try panoramas, small objects and a fixed camera."""

import numpy as np
from PIL import Image

FORMS = {  # the picture's width and height, and the photo's longer side in it
    "6:1": (1800, 300, 300),
    "1:6": (300, 1800, 300),
    "300 in 2400 x 1800": (2400, 1800, 300),
}


def ground(size: tuple[int, int], seed: int) -> Image.Image:
    """Blotches of every size in muted colours, as of a wall or a field."""
    rng = np.random.default_rng(seed)
    total = (
        np.zeros((size[1], size[0], 3), np.float32) + rng.uniform(80, 170) + rng.normal(0, 15, 3)
    )
    for cell in (400, 100, 25, 6):
        noise = rng.normal(0, 14, (size[1] // cell + 2, size[0] // cell + 2)).astype(np.float32)
        layer = np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC))
        total += layer[..., None] * rng.uniform(0.6, 1.4, 3)
    return Image.fromarray(total.clip(0, 255).astype(np.uint8))


def placed(path: str, picture: Image.Image, side: int, seed: int) -> Image.Image:
    """A copy of the picture, with the photo at a random place in it."""
    photo, picture = Image.open(path).convert("RGB"), picture.copy()
    photo = photo.resize(tuple(np.array(photo.size) * side // max(photo.size)))
    room = np.subtract(picture.size, photo.size)
    picture.paste(photo, tuple(np.random.default_rng(seed).integers(room + 1)))
    return picture
