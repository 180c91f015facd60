import io
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw, PngImagePlugin

from fsl_jax.classifier import support
from fsl_jax.cli.predict import inputs
from fsl_jax.data.readers import images
from fsl_jax.data.readers.images import (
    UnreadableImage,
    levels_of,
    read_image,
    read_images,
)

RAMP = np.linspace(0, 255, 32).astype(np.uint8)
PICTURE = np.stack(np.broadcast_arrays(RAMP[:, None], RAMP, np.uint8(60)), -1)


def encode(image, form="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), form, **options)
    return buffer.getvalue()


def distance(first, second):
    return np.abs(first.astype(int) - second).mean()


@pytest.mark.parametrize("form", ["PNG", "TIFF", "BMP", "PPM", "WEBP"])
def test_lossless_formats_give_the_pixels(form):
    np.testing.assert_array_equal(read_image(encode(PICTURE, form, lossless=True), 32), PICTURE)


@pytest.mark.parametrize(
    ("form", "mode"), [("JPEG", "RGB"), ("JPEG", "CMYK"), ("TIFF", "CMYK"), ("GIF", "P")]
)
def test_lossy_formats_and_other_colour_spaces(form, mode):
    image = Image.fromarray(PICTURE).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert distance(read_image(encode(image, form), 32), PICTURE) < 4


def test_heic():
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_pillow(Image.fromarray(PICTURE)).save(buffer := io.BytesIO(), quality=95)
    assert distance(read_image(buffer.getvalue(), 32), PICTURE) < 4


def test_heic_without_its_decoder_names_the_extra(monkeypatch):
    monkeypatch.setattr(images, "_formats", lambda: ["JPEG"])
    with pytest.raises(UnreadableImage, match=r"fsl_jax\[heic\]"):
        read_image(b"\0\0\0\x18ftypheic" + bytes(40), 32)


def test_grey_at_every_depth():
    grey = PICTURE[..., 0]
    deep = grey.astype(np.uint16) * 257
    files = [encode(grey), encode(deep), encode(deep, "TIFF"), encode(deep, "PPM")]
    files.append(encode(grey / np.float32(255), "TIFF"))
    for source in [*files, grey, grey[..., None], deep, grey / 255, grey.astype(int)]:
        np.testing.assert_array_equal(read_image(source, 32), np.stack([grey] * 3, -1))


def png_of_deep_colour(values):
    """Pillow cannot write one."""

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    kind = 2 if values.shape[2] == 3 else 4
    header = b"IHDR" + struct.pack(">IIBBBBB", *values.shape[1::-1], 16, kind, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    parts = header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))


@pytest.mark.parametrize(
    "stored",
    [
        lambda x: encode(np.uint16(x[..., 0] * 1023), "TIFF"),
        lambda x: encode(np.uint16(x[..., 0] * 4095)),
        lambda x: encode(np.int32(x[..., 0] * 255), "TIFF"),
        lambda x: encode(np.int32(x[..., 0] * (2**20 - 1)), "TIFF"),
        lambda x: encode(np.float32(x[..., 0] / 256), "TIFF"),
        lambda x: encode(np.float32(x[..., 0] * 4095), "TIFF"),
        lambda x: png_of_deep_colour(x * 4095),
        lambda x: png_of_deep_colour(np.dstack([x[..., 0] * 4095, np.full((32, 32), 65_535)])),
        lambda x: b"P6 32 32 65535\n" + (x * 4095).astype(">u2").tobytes(),
        lambda x: np.uint16(x * 1023),
    ],
)
def test_a_deep_set_fills_the_range_and_a_dim_picture_in_it_stays_dim(stored):
    sources = [stored(PICTURE / 255 / dimming) for dimming in (8, 1)]
    dim, bright = (x[..., 0] for x in read_images(sources, 32, levels=levels_of(lambda: sources)))
    assert distance(bright, PICTURE[..., 0]) < 1 and distance(dim, PICTURE[..., 0] // 8) < 1
    assert read_image(sources[0], 32).max() > 30  # alone, it has a range of its own


@pytest.mark.parametrize(("offset", "marker"), [(-600, 65_535), (29_000, 65_535), (0, -9999)])
def test_values_far_from_zero_and_markers_leave_the_contrast(offset, marker):
    values = PICTURE[..., 0].astype(np.int32) * 4 + offset
    values[:, 0] = marker
    pixels = read_image(encode(values, "TIFF"), 32)[:, 5, 0]
    assert np.ptp(pixels) > 190 and (np.diff(pixels.astype(int)) > 0).all()


def test_white_shapes_on_a_transparent_ground_stay_visible():
    icon = Image.new("RGBA", (32, 32), (255, 255, 255, 0))
    ImageDraw.Draw(icon).rectangle((8, 8, 23, 23), "white")
    ImageDraw.Draw(icon).rectangle((1, 25, 30, 30), "red")
    for source in (icon, icon.convert("LA")):
        pixels = read_image(encode(source), 32)
        assert pixels[16, 16].min() == 255 and pixels[0, 0].max() < 128


def test_odd_or_large_metadata_does_not_matter():
    entries = struct.pack("<HHIIHHII", 274, 3, 1, 6, 282, 10, 1, 38)  # the second is signed
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + struct.pack("<Iii", 0, -1, 0)
    text = PngImagePlugin.PngInfo()
    text.add_text("history", "edit " * 10**6, zip=True)
    files = encode(np.rot90(PICTURE), "JPEG", exif=exif), encode(PICTURE, pnginfo=text)
    for file in (*files, encode(PICTURE, exif=b"Exif\0\0no tags")):
        assert distance(read_image(file, 32), PICTURE) < 4


def test_transparent_pixels_are_white():
    rgba = np.dstack([PICTURE, np.where(PICTURE[..., 0] < 128, 0, 255).astype(np.uint8)])
    for source in (encode(rgba), rgba):
        pixels = read_image(source, 32)
        assert (pixels[:16] == 255).all() and (pixels[16:] == PICTURE[16:]).all()
    assert (read_image(encode(Image.new("P", (4, 4)), transparency=0), 8) == 255).all()


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_rotation(form):
    exif = Image.Exif()
    exif[0x0112] = 6  # stored a quarter turn anticlockwise
    file = encode(np.rot90(np.repeat(PICTURE, 2, 0)), form, exif=exif)
    for source in (file, Image.open(io.BytesIO(file))):
        assert distance(read_image(source, 32), PICTURE) < 4
    if form in ("PNG", "TIFF"):
        deep = encode(np.rot90(PICTURE[..., 0]).astype(np.uint16) * 4, form, exif=exif)
        assert distance(read_image(deep, 32)[..., 0], PICTURE[..., 0]) < 1


def test_paths_bytes_images_and_arrays_agree(tmp_path):
    rng = np.random.default_rng(0)
    for height, width in rng.integers(1, 90, (10, 2)):
        array = rng.integers(0, 256, (height, width, 3), np.uint8)
        (path := tmp_path / "a.png").write_bytes(encode(array))
        sources = [path, str(path), path.read_bytes(), Image.fromarray(array), array, array / 255]
        first, *others = read_images(sources, 20)
        assert first.shape == (20, 20, 3) and first.dtype == np.uint8
        assert all((first == other).all() for other in others)


def test_large_jpegs_decode_at_reduced_size(monkeypatch):
    file, sizes = encode(Image.fromarray(PICTURE).resize((1600, 1200)), "JPEG"), []
    monkeypatch.setattr(images, "_upright", lambda image: sizes.append(image.size) or image)
    assert distance(read_image(file, 32), PICTURE) < 2
    assert sizes == [(200, 150)]


def png_claiming(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    file = encode(PICTURE)
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "web page"),
        (b"plain words", "not an image"),
        (encode(PICTURE, "EPS"), "not an image"),
        (encode(PICTURE, "JPEG")[:-40], "truncated"),
        (png_claiming(16_000), "limit of 250,000,000 pixels"),
        (png_claiming(60_000), "limit of 250,000,000 pixels"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, reason):
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(UnreadableImage, match=f"bad.jpg .*{reason}"):
        read_image(tmp_path / "bad.jpg", 32)


@pytest.mark.parametrize(
    "array", [PICTURE.transpose(2, 0, 1), PICTURE * 1.0, PICTURE * np.nan, np.zeros((0, 3)), None]
)
def test_arrays_that_are_no_picture(array):
    with pytest.raises(UnreadableImage):
        read_image(array, 32)


def test_read_images_keeps_order_and_reads_little_ahead():
    taken = []

    def sources():
        for number in range(5000):
            taken.append(number)
            yield b"" if number == 3 else np.full((2, 2), number % 256, np.uint8)

    for number, result in zip(range(50), read_images(sources(), 8), strict=False):
        assert isinstance(result, UnreadableImage) if number == 3 else (result == number).all()
    assert len(taken) < 400


def test_finding_images(tmp_path):
    cafe = unicodedata.normalize("NFD", "café")
    wanted = ["loose.png", f"{cafe}/a.JPG", f"{cafe}/2020/b.Jpeg", "猫/c.HEIC"]
    stray = ["猫/._c.HEIC", "猫/Thumbs.db", "__MACOSX/猫/c.jpg", ".thumbnails/a.png", "notes/a.txt"]
    for name in wanted + stray:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "猫" / "loop").symlink_to(tmp_path)
    for name in ("itself", "itself.jpg"):
        (tmp_path / name).symlink_to(name)
    for name in ("猫/raw.CR2", "猫/raw2.cr2", "film.mp4"):
        (tmp_path / name).touch()
    paths, (unread,) = inputs.queries([tmp_path])
    assert list(paths) == sorted(tmp_path / name for name in wanted)
    examples, notes = support.read(tmp_path)
    assert [label for _, label in examples] == ["café", "café", "猫"]
    assert all(note.endswith("not read: 2 .cr2, 1 .mp4.") for note in (unread, notes[-1]))
