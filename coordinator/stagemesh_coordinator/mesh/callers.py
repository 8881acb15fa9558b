"""Who is calling, as the number by which clients take turns."""

from __future__ import annotations

import hashlib


def caller_id(*names: object) -> int:
    """64 bits that are the same in every coordinator, since several may share a worker."""
    return int.from_bytes(hashlib.blake2b(ascii(names).encode(), digest_size=8).digest())
