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
# Only these decoders ever see a user's bytes.
_FORMATS = ("PNG", "JPEG", "WEBP")
_ORIENTATION = ExifTags.Base.Orientation


def decode_image(image: Image) -> PIL.Image.Image:
    """Upright 8-bit RGB, on white where it is transparent. An animation gives its first frame.

    The bytes decide the format, whatever `mime_type` says.
    """
    picture = _open(image.data)
    width, height = picture.size
    if width * height > MAX_PIXELS:
        raise invalid(f"the image has {width}x{height} pixels; the limit is {MAX_PIXELS:,}")
    try:
        picture.load()
        rgb = _as_rgb(picture)
    except Exception as error:  # the decoders raise many kinds
        raise invalid(f"the {picture.format} image is damaged: {error}") from error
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
        raise invalid("the image is empty")
    try:
        return PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
    except PIL.Image.DecompressionBombError:
        raise invalid(f"the image has too many pixels; the limit is {MAX_PIXELS:,}") from None
    except PIL.UnidentifiedImageError:
        raise invalid(
            f"the image is not a readable PNG, JPEG or WebP file; it starts with {data[:12]!r}"
        ) from None
    except Exception as error:
        raise invalid(f"the image is damaged: {error}") from error


def _as_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255, which turns nearly all of it white.
        grey = np.asarray(picture)
        levels = (grey >> 8).astype(np.uint8)
        if (clear := picture.info.get("transparency")) is not None:
            levels[grey == clear] = 255
        return PIL.Image.fromarray(levels).convert("RGB")
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    layer = picture.convert("RGBA")
    canvas = PIL.Image.new("RGB", picture.size, "white")
    canvas.paste(layer, mask=layer)
    return canvas
