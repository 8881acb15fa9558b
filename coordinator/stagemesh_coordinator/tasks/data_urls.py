"""Files as JSON carries them."""

from __future__ import annotations

import base64
import re

from stagemesh.limits import KIB
from stagemesh_coordinator.tasks.errors import ApiError, unsupported

_PIECE = 64 * KIB
# A browser's has the codecs after the type, with commas between them.
DATA_URL = re.compile(r"\Adata:([^;,]{0,200})(?:;.{0,200}?)??;base64,", re.IGNORECASE)


def from_data_url(url: str, path: str) -> tuple[bytes, str]:
    """The file and its MIME type."""
    if not (head := DATA_URL.match(url)):
        raise unsupported(path, "the server fetches nothing; send a base64 data URL")
    return from_base64(url, path, head.end()), head[1]


def from_base64(text: str, path: str, start: int = 0) -> bytes:
    """Also in lines, in the alphabet for URLs, or without its padding."""
    pieces, letters = [], b""
    try:
        for at in range(start, len(text), _PIECE):
            # The last letters wait, since only they may be padding.
            if (whole := (len(letters) - 4) // 4 * 4) > 0:
                if b"=" in letters[:whole]:
                    raise ValueError
                pieces.append(base64.b64decode(letters[:whole], b"-_", validate=True))
                letters = letters[whole:]
            letters += text[at : at + _PIECE].encode("ascii").translate(None, b" \t\r\n")
        pieces.append(base64.b64decode(letters + b"=" * (-len(letters) % 4), b"-_", validate=True))
    except ValueError:
        raise ApiError(f"'{path}' is not base64", path) from None
    if not (data := b"".join(pieces)):
        raise ApiError(f"'{path}' is empty", path)
    return data
