"""What the image routes send: an entry of a whole answer, or the events of a stream."""

from __future__ import annotations

import base64
import struct
import time
from typing import Any

from stagemesh.media import Image

_PNG = b"\x89PNG\r\n\x1a\n"
# Clients need it, and a stage that draws counts no tokens.
_USAGE = {
    "input_tokens": 0,
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
    "output_tokens": 0,
    "total_tokens": 0,
}


def entry(image: Image) -> dict[str, Any]:
    return {"b64_json": base64.b64encode(image.data).decode()}


def event(kind: str, image: Image, preview: int | None) -> dict[str, Any]:
    """`preview` is its number, or None for a result."""
    head, size = image.data[:24], "auto"
    if head.startswith(_PNG) and len(head) == 24:
        size = "{}x{}".format(*struct.unpack(">II", head[16:]))
    shown = entry(image) | {
        "created_at": int(time.time()),
        "size": size,
        "quality": "auto",
        "background": "auto",
        "output_format": image.mime_type.removeprefix("image/") or "png",
    }
    if preview is None:
        return {"type": f"{kind}.completed", **shown, "usage": _USAGE}
    return {"type": f"{kind}.partial_image", **shown, "partial_image_index": preview}
