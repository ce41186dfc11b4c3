import io
import struct

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from muda_tf.data.decoding import ImageDecodeError, read_image
from muda_tf.data.framing import Framing
from muda_tf.data.graph_framing import resize_in_graph
from muda_tf.data.pixel_formats import convert_to_rgb
from muda_tf.serving.decoding import decode_or_error, to_rgb

VALUES = np.random.default_rng(0).integers(0, 256, (13, 18, 4), dtype=np.uint8)
VALUES_16_BIT = VALUES.view(np.uint16)
RGBA = Image.fromarray(VALUES)
RGB = RGBA.convert("RGB")
WHITE_ON_TRANSPARENT = Image.fromarray(VALUES | np.uint8([255, 255, 255, 0]))
MODES = {
    "JPEG": ["L", "RGB", "CMYK"],
    "PNG": ["1", "L", "LA", "P", "RGB", "RGBA"],
    "BMP": ["1", "L", "P", "RGB", "RGBA"],
    "GIF": ["L", "P"],
    "WEBP": ["RGB", "RGBA"],
}


def encode(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def convert_sample(mode):
    return (RGBA if "A" in mode else RGB).convert(mode)


def encode_transparent(mode, image_format, **options):
    image = convert_sample(mode)
    return encode(image, image_format, transparency=image.getpixel((0, 0)), **options)


def create_top_down_alpha_bmp():
    masks = struct.pack("<4I", 0xFF0000, 0xFF00, 0xFF, 0xFF000000)
    info = struct.pack("<IiiHHI20x", 108, 18, -13, 1, 32, 3) + masks + bytes(52)
    return b"BM" + struct.pack("<3I", 0, 0, 122) + info + VALUES.tobytes()


def create_4_bit_bmp():
    info = struct.pack("<IiiHHI20x", 40, 7, 5, 1, 4, 0)
    return b"BM" + struct.pack("<3I", 0, 0, 118) + info + VALUES.tobytes()[:84]


def create_exif(orientation, order):
    magic = b"II*\0" if order == "<" else b"MM\0*"
    entries = (0x0100, 3, 1, 18, 0x0112, 3, 1, orientation)
    return b"Exif\0\0" + magic + struct.pack(order + "IH" + "HHIH2x" * 2 + "4x", 8, 2, *entries)


SAMPLES = {f"{k} {mode}": encode(convert_sample(mode), k) for k in MODES for mode in MODES[k]} | {
    "JPEG progressive": encode(RGB, "JPEG", progressive=True),
    "JPEG trailer": encode(RGB, "JPEG") + b"appended video",
    "JPEG bad EXIF": encode(RGB, "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"),
    "JPEG cut EXIF": encode(RGB, "JPEG", exif=create_exif(6, "<")[:-12]),
    "PNG bad EXIF": encode(RGB, "PNG", exif=b"nonsense"),
    "PNG 16-bit": encode(Image.fromarray(VALUES_16_BIT[..., 0]), "PNG"),
    "PNG 12 of 16 bits": encode(Image.fromarray(VALUES_16_BIT[..., 0] >> 4), "PNG"),
    "PNG 8 of 16 bits": encode(Image.fromarray(VALUES_16_BIT[..., 0] >> 8), "PNG"),
    "PNG 16-bit transparent": encode(
        Image.fromarray(VALUES_16_BIT[..., 0] >> 4),
        "PNG",
        transparency=int(VALUES_16_BIT[0, 0, 0] >> 4),
    ),
    "PNG 16-bit colour": tf.io.encode_png(VALUES_16_BIT[..., [0, 1, 0]]).numpy(),
    "PNG 12-bit colour": tf.io.encode_png(VALUES_16_BIT[..., [0, 1, 0]] >> 4).numpy(),
    "PNG 16-bit LA": tf.io.encode_png(VALUES_16_BIT).numpy(),
    "PNG 16-bit RGBA": tf.io.encode_png(
        VALUES_16_BIT[..., [0, 1, 0, 1]] >> np.uint16([4, 4, 4, 0])
    ).numpy(),
    "PNG white on transparent": encode(WHITE_ON_TRANSPARENT, "PNG"),
    "PNG LA white on transparent": encode(WHITE_ON_TRANSPARENT.convert("LA"), "PNG"),
    "WEBP white on transparent": encode(WHITE_ON_TRANSPARENT, "WEBP", lossless=True),
    "GIF white on transparent": encode(RGB.convert("1").convert("P"), "GIF", transparency=0),
    "PNG 4-bit transparent": encode(RGB.quantize(16), "PNG", transparency=3),
    "PNG P transparent": encode_transparent("P", "PNG"),
    "PNG L transparent": encode_transparent("L", "PNG"),
    "PNG RGB transparent": encode_transparent("RGB", "PNG"),
    "GIF transparent": encode_transparent("P", "GIF", comment="note", loop=0),
    "GIF own palette": encode_transparent("P", "GIF", include_color_table=True),
    "GIF animated": encode(RGB, "GIF", save_all=True, append_images=[RGB.rotate(90)]),
    "WEBP lossless": encode(RGBA, "WEBP", lossless=True),
    "BMP alpha": create_top_down_alpha_bmp(),
    "BMP 4-bit": create_4_bit_bmp(),
}


@pytest.fixture(scope="module")
def decode():
    graph = tf.function(
        lambda encoded: decode_or_error(encoded, 64),
        input_signature=[tf.TensorSpec([], tf.string)],
        autograph=False,
    )

    def run(encoded):
        pixels, error = graph(encoded)
        return pixels.numpy(), error.numpy().decode()

    return run


def assert_matches_pillow(decode, encoded):
    pixels, error = decode(encoded)
    assert error == ""
    np.testing.assert_array_equal(pixels, read_image(io.BytesIO(encoded)), strict=True)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("name", SAMPLES)
def test_decode_matches_pillow(decode, name):
    assert_matches_pillow(decode, SAMPLES[name])


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("channels", [[0], [0, 1, 0]])
def test_decode_scales_16_bit_values_by_bit_depth(bit_depth, channels):
    values = VALUES_16_BIT[..., channels] >> 3
    encoded = tf.io.encode_png(values)
    expected = np.broadcast_to(np.minimum(values // 2 ** (bit_depth - 8), 255), (13, 18, 3))
    np.testing.assert_array_equal(decode_or_error(encoded, 64, bit_depth)[0], expected)
    np.testing.assert_array_equal(read_image(io.BytesIO(encoded.numpy()), 64, bit_depth), expected)


@pytest.mark.parametrize("min_value", [0, 240])
def test_to_rgb_matches_pillow_for_each_value_and_alpha(min_value):
    value, alpha = np.mgrid[min_value:256, :256].astype(np.uint8)
    pixels = np.dstack([value, value, value, alpha])
    np.testing.assert_array_equal(to_rgb(tf.constant(pixels)), convert_to_rgb(pixels))


@pytest.mark.parametrize(("min_decode_size", "height"), [(70, 131), (65, 66), (32, 33), (5, 17)])
def test_decode_downscales_large_jpeg_like_pillow(tmp_path, min_decode_size, height):
    (tmp_path / "image").write_bytes(encoded := encode(RGB.resize((203, 131)), "JPEG"))
    pixels, _ = decode_or_error(tf.constant(encoded), min_decode_size)
    np.testing.assert_array_equal(pixels, read_image(str(tmp_path / "image"), min_decode_size))
    assert len(pixels) == height


def test_jpeg_downscaling_error_is_below_a_one_pixel_shift(tmp_path):
    RGB.resize((1203, 901)).save(path := str(tmp_path / "photo.jpg"))
    framing = Framing(48)
    full_size, downscaled = read_image(path), read_image(path, framing.min_decode_size)
    exact, approximate = (
        framing.crop(framing.resize(pixels)).astype(float) for pixels in (full_size, downscaled)
    )
    one_pixel_shift_error = np.abs(np.diff(exact, axis=0)).mean()
    assert len(downscaled) == 113 and np.abs(exact - approximate).mean() < one_pixel_shift_error / 3


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("order", "<>")
def test_decode_matches_pillow_for_each_orientation(decode, image_format, order):
    for orientation in range(10):
        encoded = encode(RGB, image_format, exif=create_exif(orientation, order))
        assert_matches_pillow(decode, encoded)
        assert decode(encoded)[0].shape[0] == (18 if 5 <= orientation <= 8 else 13)


@pytest.mark.parametrize(
    "text", [b"", b"x", b"BM", b"BMW makes cars and motorcycles" * 3, b"GIF8", b"GIF89a is old;"]
)
def test_decode_returns_error_for_text(decode, text):
    pixels, error = decode(text)
    assert error and pixels.shape == (1, 1, 3)


@pytest.mark.parametrize("name", ["JPEG RGB", "PNG RGB", "BMP P", "GIF P", "WEBP RGB"])
def test_decode_returns_error_for_truncated_file(decode, name):
    encoded = SAMPLES[name]
    for length in [*range(60), len(encoded) // 2, len(encoded) - 1]:
        assert decode(encoded[:length])[1], length


@pytest.mark.parametrize(
    ("name", "offset", "size"),
    [
        ("JPEG RGB", SAMPLES["JPEG RGB"].index(b"\xff\xc0") + 5, struct.pack(">2H", 9000, 9000)),
        ("PNG RGB", 16, struct.pack(">2I", 9000, 9000)),
        ("GIF P", 6, struct.pack("<2H", 9000, 9000)),
        ("WEBP RGB", 26, struct.pack("<2H", 9000, 9000)),
        ("WEBP lossless", 21, struct.pack("<I", 9000 << 14 | 9000)),
        ("WEBP RGBA", 24, (9000).to_bytes(3, "little") * 2),
    ],
)
def test_decode_returns_error_above_max_pixels(decode, name, offset, size):
    encoded = SAMPLES[name]
    assert "80,000,000" in decode(encoded[:offset] + size + encoded[offset + len(size) :])[1]


@pytest.mark.parametrize(
    ("encoded", "cause"),
    [
        (encode(Image.new("1", (65_536, 1)), "PNG"), "side of over 65,535"),
        (encode(Image.new("1", (1, 65_536)), "BMP"), "side of over 65,535"),
    ],
    ids=["wide", "tall"],
)
def test_decode_error_matches_pillow_above_max_side(decode, tmp_path, encoded, cause):
    (tmp_path / "image").write_bytes(encoded)
    with pytest.raises(ImageDecodeError, match=cause) as error:
        read_image(str(tmp_path / "image"))
    assert decode(encoded)[1] == str(error.value)


def test_resize_in_graph_accepts_max_side(decode):
    pixels, _ = decode(encode(Image.new("L", (65_535, 1), 7), "PNG"))
    assert (resize_in_graph(Framing(32), tf.constant(pixels)).numpy() == 7).all()


def test_decode_returns_error_for_animated_webp(decode):
    encoded = encode(RGB, "WEBP", save_all=True, append_images=[RGB.rotate(90)])
    assert "animated" in decode(encoded)[1]


def corrupt_bytes(encoded, rng):
    data = np.frombuffer(encoded, np.uint8).copy()
    start = rng.integers(len(data))
    part = data[start : start + rng.choice([1, 4, 40])]
    part[:] = rng.integers(0, 256, len(part))
    return data.tobytes()


def test_saved_decoder_isolates_corrupt_rows(tmp_path):
    def decode_height(encoded):
        pixels, error = decode_or_error(encoded, 64)
        return {"height": tf.shape(pixels)[0], "error": error}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def serve(rows):
        types = {"height": tf.int32, "error": tf.string}
        return tf.map_fn(decode_height, rows, fn_output_signature=types)

    tf.saved_model.save(tf.Module(), str(tmp_path), serve.get_concrete_function())
    rng = np.random.default_rng(0)
    rows = [corrupt_bytes(sample, rng) for sample in SAMPLES.values() for _ in range(10)]
    # TF Serving takes this route.
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        loaded = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path))
        signature = loaded.signature_def["serving_default"]
        heights, errors = session.run(
            [signature.outputs[key].name for key in ("height", "error")],
            {signature.inputs["rows"].name: [b"", *rows, SAMPLES["PNG L"]]},
        )
    assert (errors[0], errors[-1], heights[-1]) == (b"empty file", b"", 13)
    assert (heights > 0).all() and (errors == b"truncated or damaged image").sum() > 50


@pytest.mark.parametrize(
    ("pixel", "expected"),
    [([9], [9] * 3), ([0, 51], [204] * 3), ([1, 2, 3], [1, 2, 3]), ([1, 2, 3, 0], [255] * 3)],
)
def test_to_rgb_accepts_each_channel_count(pixel, expected):
    pixels = tf.constant([[pixel]], tf.uint8)
    any_channels = tf.function(to_rgb, input_signature=[tf.TensorSpec([None] * 3, tf.uint8)])
    for convert in (to_rgb, tf.function(to_rgb), any_channels):
        assert convert(pixels).numpy().tolist() == [[expected]]
