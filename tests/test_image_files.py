import os
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageFile

from muda_tf.data.decoding import ImageDecodeError, convert_pil_image, read_image, read_image_size
from muda_tf.data.pixel_formats import estimate_bit_depth
from muda_tf.data.tiff_stacks import warn_of_tiff_stacks

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]
EXPECTED_BY_ORIENTATION = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: np.rot90(PIXELS, 2),
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS, -1),
    7: np.rot90(PIXELS, 2).swapaxes(0, 1),
    8: np.rot90(PIXELS),
}


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "é, misnamed.JPG")


@pytest.mark.parametrize("image_format", ["PNG", "BMP", "WEBP", "TIFF", "PPM"])
def test_read_image_ignores_file_extension(path, image_format):
    Image.fromarray(PIXELS).save(path, image_format, lossless=True)
    np.testing.assert_array_equal(read_image(os.fsencode(path)), PIXELS, strict=True)


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize("scale", [1, 16, 257])
def test_read_image_infers_bit_depth_by_default(path, image_format, scale):
    Image.fromarray(GREY.astype(np.uint16) * scale).save(path, image_format)
    np.testing.assert_array_equal(read_image(path), np.dstack([GREY] * 3))


def test_read_image_reports_memory_error(path, monkeypatch):
    def raise_memory_error(image):
        raise MemoryError

    Image.fromarray(PIXELS).save(path, "PNG")
    monkeypatch.setattr(ImageFile.ImageFile, "load", raise_memory_error)
    assert read_image_size(path) == (7, 5)
    with pytest.raises(ImageDecodeError, match="not enough memory"):
        read_image(path)


def test_convert_pil_image_does_not_modify_input():
    image = Image.new("LA", (2, 1), (0, 51))
    pixels = convert_pil_image(image)
    assert pixels.tolist() == [[[204] * 3] * 2]
    pixels[:] = 9
    assert (image.mode, image.getpixel((0, 0))) == ("LA", (0, 51))


def test_read_image_returns_first_gif_frame(path):
    Image.fromarray(PIXELS).save(path, "GIF", save_all=True, append_images=[Image.fromarray(GREY)])
    np.testing.assert_array_equal(read_image(path), PIXELS)


def test_read_image_converts_cmyk(path):
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save(path, "JPEG")
    np.testing.assert_allclose(read_image(path)[0, 0], [0, 255, 255], atol=2)


def test_read_image_composites_over_white(path):
    Image.fromarray(np.uint8([[[0, 0, 0, 0], [0, 0, 0, 51], [1, 2, 3, 255]]])).save(path, "PNG")
    assert read_image(path).tolist() == [[[255] * 3, [204] * 3, [1, 2, 3]]]


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", EXPECTED_BY_ORIENTATION)
def test_read_image_applies_orientation(path, image_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PIXELS).save(path, image_format, exif=exif, lossless=True)
    np.testing.assert_array_equal(read_image(path), EXPECTED_BY_ORIENTATION[orientation])
    assert read_image_size(path) == EXPECTED_BY_ORIENTATION[orientation].shape[1::-1]
    with Image.open(path) as image:
        for _ in range(2):
            np.testing.assert_array_equal(
                convert_pil_image(image), EXPECTED_BY_ORIENTATION[orientation]
            )


def test_read_image_names_cause_for_non_image(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("hello")
    os.mkfifo(tmp_path / "pipe")
    Image.fromarray(PIXELS).save(tmp_path / "pcx", "PCX")
    causes = {"gone": "no such", "empty": "empty", "pipe": "regular", "text": "JPEG", "pcx": "JPEG"}
    for name, cause in causes.items():
        with pytest.raises(ImageDecodeError, match=cause) as error:
            read_image(str(tmp_path / name))
        assert str(tmp_path) not in str(error.value)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "BMP", "GIF", "WEBP", "PPM"])
def test_read_image_rejects_truncated_file(path, image_format):
    Image.fromarray(PIXELS).resize((64, 64)).save(path, image_format)
    os.truncate(path, os.path.getsize(path) * 3 // 4)
    with pytest.raises(ImageDecodeError, match="truncated"):
        read_image(path)


@pytest.mark.parametrize("side", [9000, 50_000])
def test_read_image_rejects_oversized_header(path, side):
    Image.fromarray(PIXELS).save(path, "PNG")
    header = b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0)
    with open(path, "r+b") as file:
        file.seek(12)
        file.write(header + struct.pack(">I", zlib.crc32(header)))
    with pytest.raises(ImageDecodeError, match="80,000,000"):
        read_image(path)


def test_read_image_composites_white_content_over_black(path):
    Image.fromarray(np.dstack([np.full_like(PIXELS, 255), GREY])).save(path, "PNG")
    np.testing.assert_array_equal(read_image(path), np.dstack([GREY] * 3))


def test_read_image_keeps_fully_transparent_image_white(path):
    Image.fromarray(np.dstack([PIXELS, 0 * GREY])).save(path, "PNG")
    assert (read_image(path) == 255).all()


@pytest.mark.parametrize("extra_sample", ["unassalpha", "unspecified"])
@pytest.mark.parametrize("band", [GREY[::-1], 0 * GREY])
def test_read_image_drops_fourth_tiff_band(path, extra_sample, band):
    tifffile.imwrite(
        path, np.dstack([PIXELS, band]), photometric="rgb", extrasamples=[extra_sample]
    )
    np.testing.assert_array_equal(read_image(path), PIXELS)


def test_read_image_applies_tiff_alpha_mask(path):
    Image.fromarray(np.dstack([PIXELS, np.uint8(GREY > 99) * 255])).save(path, "TIFF")
    np.testing.assert_array_equal(read_image(path), np.where(GREY[..., None] > 99, PIXELS, 255))
    Image.fromarray(np.dstack([0 * PIXELS, GREY])).save(path, "TIFF")
    np.testing.assert_array_equal(read_image(path)[..., 0], 255 - GREY)


@pytest.mark.parametrize("band_count", [3, 4])
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("byte_order", "<>")
def test_read_image_keeps_low_bytes_of_colour_tiff(path, band_count, compression, byte_order):
    values = np.dstack([PIXELS, GREY])[..., :band_count].astype(np.uint16) * 4 + 3
    options = {"compression": compression, "byteorder": byte_order, "rowsperstrip": 2}
    tifffile.imwrite(path, values, photometric="rgb", **options)
    np.testing.assert_array_equal(read_image(path, bit_depth=10), PIXELS)


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ((5, 7, 4), {"photometric": "minisblack", "planarconfig": "contig"}, "multispectral"),
        ((3, 5, 7), {"photometric": "rgb", "planarconfig": "separate"}, "separate colour planes"),
    ],
)
def test_read_image_names_unsupported_tiff_layout(path, shape, options, cause):
    tifffile.imwrite(path, np.ones(shape, np.uint16), **options)
    with pytest.raises(ImageDecodeError, match=cause):
        read_image(path)


@pytest.mark.parametrize("image_format", ["AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_read_image_decodes_avif_and_heic(path, image_format, orientation):
    image, exif = Image.fromarray(GREY).resize((96, 64)).convert("RGB"), Image.Exif()
    exif[0x0112] = orientation
    if image_format == "AVIF":
        image.save(path, "AVIF", quality=95, speed=10, exif=exif)
    else:
        pillow_heif.from_pillow(image).save(path, quality=95, exif=exif.tobytes())
    expected = np.rot90(image, -1 if orientation == 6 else 0)
    np.testing.assert_allclose(read_image(path, 8), expected, atol=8)
    assert read_image_size(path) == expected.shape[1::-1]
    os.truncate(path, os.path.getsize(path) // 2)
    with pytest.raises(ImageDecodeError, match="truncated"):
        read_image(path)


def test_read_image_accepts_64_megapixel_photo(path):
    Image.new("L", (9248, 6936), 90).save(path, "JPEG")
    np.testing.assert_array_equal(read_image(path, 448), np.full((867, 1156, 3), 90))


def test_warn_of_tiff_stacks_ignores_single_pages_and_thumbnails(tmp_path, caplog):
    page = Image.fromarray(PIXELS)
    extra_pages = {"a": [], "b": [page.resize((2, 2))], "c": [page], "d": [page, page]}
    for name, pages in extra_pages.items():
        page.save(tmp_path / f"{name}.TIF", save_all=True, append_images=pages)
    warn_of_tiff_stacks(str(tmp_path / f"{name}.TIF") for name in "abcde")
    [message] = caplog.messages
    assert "2 multi-page" in message and "c.TIF" in message


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("hot_value", [4096, 65535])
def test_estimate_bit_depth_ignores_hot_pixel_and_dark_image(bit_depth, hot_value):
    bright = PIXELS.astype(np.uint16) << (bit_depth - 8)
    bright[0, 0] = hot_value
    assert estimate_bit_depth([bright >> 8, bright, PIXELS]) == bit_depth
    assert estimate_bit_depth([PIXELS]) is None
