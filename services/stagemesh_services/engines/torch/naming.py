"""Names a prompt's positions, so that two starts with equal names compute the same.

A token in its usual place is named by its id, as the tokens of an answer are. Any other position
is named by a digest of what the model reads there.
"""

from __future__ import annotations

from collections.abc import Iterable
from hashlib import sha256

import torch

from stagemesh_services.engines.interface import EMBEDDED, Origin

_ABOVE_IDS = 1 << 128


def names_of(prompt: list[int], embeds: torch.Tensor | None, origin: Origin) -> list[int]:
    """It blocks, and waits for a GPU that holds rows which have no keys."""
    names = list(prompt)
    if embeds is not None:
        places = (at for at, token in enumerate(prompt) if token == EMBEDDED)
        kind = b"key" if origin.keys else str(embeds.dtype).encode()
        for at, content in zip(places, origin.keys or _contents(embeds), strict=True):
            names[at] = _digest(kind, content)
    usual = 0
    for at, axes in enumerate(origin.positions[: len(prompt)]):
        if any(each != usual for each in axes):
            names[at] = renamed(names[at], repr(list(axes)).encode())
        usual = max(usual if at else axes[0], max(axes) + 1)
    return names


def renamed(name: int, more: bytes) -> int:
    return _digest(str(name).encode(), more)


def _contents(rows: torch.Tensor) -> Iterable[bytes]:
    return map(bytes, rows.detach().cpu().contiguous().view(torch.uint8).numpy())


def _digest(kind: bytes, content: bytes) -> int:
    return _ABOVE_IDS + int.from_bytes(sha256(kind + b":" + content).digest()[:16])
