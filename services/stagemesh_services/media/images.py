"""Pictures as users send them, turned into what a viewer would show, and back."""

from __future__ import annotations

import io
from contextlib import suppress

import numpy as np
import PIL.Image
from PIL import ExifTags, ImageOps

from stagemesh.errors import invalid
from stagemesh.media import Image

# A file of a few kilobytes can claim billions of pixels. This admits a 50-megapixel camera.
MAX_PIXELS = 64_000_000
PIL.Image.init()
# Pillow draws EPS by running Ghostscript, and an IPTC file may hold one. The rest it only names.
_NOT_READ = ("EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF")
_FORMATS = tuple(name for name in PIL.Image.ID if name not in _NOT_READ)
_ORIENTATION = ExifTags.Base.Orientation


def decode_image(image: Image) -> PIL.Image.Image:
    """Upright 8-bit RGB, on white where it is transparent. An animation gives its first frame.

    The bytes decide the format, whatever `mime_type` says.
    """
    picture = _open(image.data)
    width, height = picture.size
    if width * height > MAX_PIXELS:
        raise invalid(
            f"the image has {width}x{height} pixels; the limit is {MAX_PIXELS:,}", "image"
        )
    try:
        picture.load()
        rgb = _as_rgb(picture)
    except Exception as error:  # the decoders raise many kinds
        raise invalid(f"the {picture.format} image is damaged or cut short", "image") from error
    rgb.info.clear()  # or a later reader would apply the rotation again
    with suppress(Exception):  # viewers show a picture whose metadata is broken
        # This tag alone, since Pillow would write the others back, and can fail at that.
        rgb.getexif()[_ORIENTATION] = picture.getexif()[_ORIENTATION]
    ImageOps.exif_transpose(rgb, in_place=True)
    return rgb


def encode_png(picture: PIL.Image.Image) -> Image:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)  # several times faster than the default
    return Image(file.getvalue(), "image/png")


def _open(data: bytes) -> PIL.Image.Image:
    """Reads the header alone."""
    if not data:
        raise invalid("the image is empty", "image")
    try:
        return PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
    except PIL.Image.DecompressionBombError:
        raise invalid(
            f"the image has too many pixels; the limit is {MAX_PIXELS:,}", "image"
        ) from None
    except PIL.UnidentifiedImageError:
        raise invalid(
            "the image is not a readable PNG, JPEG, WebP, GIF, AVIF, BMP, TIFF or other picture: "
            f"it is damaged, or of another kind. It starts with {data[:12]!r}",
            "image",
        ) from None
    except Exception as error:
        raise invalid("the image's header is damaged or cut short", "image") from error


def _as_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith(("I", "F")):
        # Pillow would clip deep grey at 255, which turns nearly all of it white.
        grey = np.nan_to_num(np.asarray(picture), posinf=0, neginf=0)
        scale = np.float32(256 / _white(picture.mode, float(grey.max())))
        levels = (grey * scale).clip(0, 255).astype(np.uint8)
        if (clear := picture.info.get("transparency")) is not None:
            levels[grey == clear] = 255
        return PIL.Image.fromarray(levels).convert("RGB")
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    layer = picture.convert("RGBA")
    canvas = PIL.Image.new("RGB", picture.size, "white")
    canvas.paste(layer, mask=layer)
    return canvas


def _white(mode: str, brightest: float) -> float:
    """Floats and 32-bit integers do not say their range, so it is the least usual one that fits."""
    usual = {"F": (1, 256, 65536), "I": (256, 65536)}.get(mode, (65536,))
    return next((each for each in usual if brightest <= each), brightest)
