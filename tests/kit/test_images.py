import io
import random
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
from grpc import StatusCode
from PIL import ImageOps

from stagemesh import Image, MeshError
from stagemesh_services.media.images import decode_image, encode_png

NOISE = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8))


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return Image(file.getvalue(), "image/wrong")


def refusal(data):
    with pytest.raises(MeshError) as caught:
        decode_image(Image(data))
    assert (caught.value.code, caught.value.param) == (StatusCode.INVALID_ARGUMENT, "image")
    return caught.value.message


@pytest.mark.parametrize(
    ("kind", "mode", "colour", "options", "shown"),
    [
        ("PNG", "1", 1, {}, (255, 255, 255)),
        ("PNG", "L", 90, {}, (90, 90, 90)),
        ("PNG", "LA", (0, 128), {}, (127, 127, 127)),
        ("PNG", "I;16", 0x5A00, {}, (90, 90, 90)),
        ("PNG", "I;16", 0x5A00, {"transparency": 0x5A00}, (255, 255, 255)),
        ("PNG", "P", (200, 0, 50), {}, (200, 0, 50)),
        ("PNG", "P", (200, 0, 50), {"transparency": 0}, (255, 255, 255)),
        ("PNG", "RGB", (1, 2, 3), {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("PNG", "RGBA", (255, 0, 0, 128), {}, (255, 127, 127)),
        ("JPEG", "RGB", (200, 0, 50), {}, (200, 0, 50)),
        ("JPEG", "L", 90, {"progressive": True}, (90, 90, 90)),
        ("JPEG", "CMYK", (255, 0, 0, 0), {}, (0, 255, 255)),
        ("WEBP", "RGB", (200, 0, 50), {}, (200, 0, 50)),
        ("WEBP", "RGBA", (0, 0, 0, 0), {}, (255, 255, 255)),
        ("GIF", "P", (200, 0, 50), {}, (200, 0, 50)),
        ("GIF", "RGBA", (0, 0, 0, 0), {}, (255, 255, 255)),
        ("BMP", "RGB", (200, 0, 50), {}, (200, 0, 50)),
        ("BMP", "1", 0, {}, (0, 0, 0)),
        ("AVIF", "RGB", (200, 0, 50), {}, (200, 0, 50)),
        ("AVIF", "RGBA", (0, 0, 0, 0), {}, (255, 255, 255)),
        ("TIFF", "CMYK", (255, 0, 0, 0), {"compression": "tiff_lzw"}, (0, 255, 255)),
        ("TIFF", "1", 1, {"compression": "group4"}, (255, 255, 255)),
        ("TIFF", "I;16B", 0x5A5A, {}, (90, 90, 90)),
        ("TIFF", "I", 90, {}, (90, 90, 90)),
        ("TIFF", "I", 0x5A00, {}, (90, 90, 90)),
        ("TIFF", "F", 0.5, {}, (128, 128, 128)),
        ("TIFF", "LAB", (255, 128, 128), {}, (255, 255, 255)),
        ("TIFF", "YCbCr", (90, 128, 128), {"compression": "jpeg"}, (90, 90, 90)),
        ("PPM", "I;16", 0x5A00, {}, (90, 90, 90)),
        ("JPEG2000", "RGB", (200, 0, 50), {}, (200, 0, 50)),
        ("TGA", "LA", (0, 128), {}, (127, 127, 127)),
        ("ICO", "RGB", (200, 0, 50), {"sizes": [(9, 5)]}, (200, 0, 50)),
    ],
)
def test_every_kind_becomes_what_a_viewer_shows(kind, mode, colour, options, shown):
    picture = decode_image(saved(PIL.Image.new(mode, (9, 5), colour), kind, **options))
    assert (picture.mode, picture.size) == ("RGB", (9, 5))
    assert np.abs(np.asarray(picture, int) - shown).max() <= 3


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_rotation_is_applied_once(kind, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    image = saved(NOISE, kind, exif=exif)
    expected = ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(image.data)))
    assert expected.size == ((20, 30) if 5 <= orientation <= 8 else (30, 20))
    assert np.array_equal(ImageOps.exif_transpose(decode_image(image)), expected)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_gives_its_first_frame(kind):
    first, later = (PIL.Image.new("RGB", (9, 5), colour) for colour in ("red", "blue"))
    picture = decode_image(saved(first, kind, save_all=True, append_images=[later]))
    assert np.abs(np.asarray(picture, int) - (255, 0, 0)).max() <= 3


def test_png_loses_nothing():
    image = encode_png(NOISE)
    assert image.mime_type == "image/png"
    assert np.array_equal(decode_image(image), NOISE)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8001, 10_000, 2**31 - 1])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = saved(NOISE).data
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    forged = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    assert "the limit is 64,000,000" in refusal(forged)


def test_other_files_are_named():
    assert "empty" in refusal(b"")
    assert "not a readable" in refusal(saved(NOISE, "EPS").data), "it would run Ghostscript"
    assert "%PDF" in refusal(b"%PDF-1.7")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
@pytest.mark.filterwarnings("ignore")
def test_damage_is_never_a_crash(kind):
    data, chance = saved(NOISE, kind).data, random.Random(0)
    assert "damaged" in refusal(data[: len(data) * 3 // 4])
    for _ in range(100):
        damaged = bytearray(data)
        damaged[chance.randrange(len(data))] = chance.randrange(256)
        try:
            assert decode_image(Image(bytes(damaged))).mode == "RGB"
        except MeshError as error:
            assert error.code is StatusCode.INVALID_ARGUMENT
