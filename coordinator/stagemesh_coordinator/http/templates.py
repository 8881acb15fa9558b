"""The JSON of an event that is sent for each token, written once for the whole answer."""

from __future__ import annotations

import secrets
from json.encoder import encode_basestring_ascii

# It stands for a value that changes. No client can guess it, so no text of theirs becomes a hole.
HOLE = secrets.token_hex(16)
# A string as `json.dumps` writes it.
quoted = encode_basestring_ascii


def template(json_text: str) -> str:
    """For the `%` operator, which fills the holes in their order."""
    return json_text.replace("%", "%%").replace(quoted(HOLE), "%s")
