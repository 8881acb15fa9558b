"""The registered voices: their rules, and the store that keeps them in memory."""

from __future__ import annotations

import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from grpc import StatusCode

from stagemesh.budget import BUDGET
from stagemesh.errors import MeshError, invalid
from stagemesh.limits import KIB, MIB

MAX_VOICES = 256
MAX_VOICES_BYTES = 256 * MIB
MAX_TEXT_BYTES = 16 * KIB
_MAX_NAME_BYTES = 128
# What some file system would not have in a file's name.
_NOT_IN_NAMES = '/\\:*?"<>|'


@dataclass(frozen=True)
class Voice:
    name: str
    recording: bytes
    # The recording's words, or "".
    text: str

    @property
    def size(self) -> int:
        return len(self.recording) + len(self.text.encode())


class VoiceStore(Protocol):
    """Names match by their `key_of`. Failures are MeshErrors."""

    # Its voices outlive this process, and other coordinators can have them.
    is_durable: bool

    async def names(self) -> list[str]: ...

    async def get(self, name: str) -> Voice | None: ...

    async def add(self, voice: Voice) -> None:
        """Refuses a name that is taken, and a voice that there is no room for."""

    async def remove(self, name: str) -> bool:
        """Whether it was there."""


class MemoryVoices:
    is_durable = False

    def __init__(self) -> None:
        self._voices: dict[str, Voice] = {}

    async def names(self) -> list[str]:
        return [self._voices[key].name for key in sorted(self._voices)]

    async def get(self, name: str) -> Voice | None:
        return self._voices.get(key_of(name))

    async def add(self, voice: Voice) -> None:
        if key_of(voice.name) in self._voices:
            raise taken(voice.name)
        sizes = [each.size for each in self._voices.values()]
        check_room(sizes, voice, min(MAX_VOICES_BYTES, BUDGET.most / 4))
        self._voices[key_of(voice.name)] = voice
        # In no Hold, since the budget ends a hold to make room, and a voice has to stay.
        BUDGET.held += voice.size

    async def remove(self, name: str) -> bool:
        if voice := self._voices.pop(key_of(name), None):
            BUDGET.held -= voice.size
        return voice is not None


def key_of(name: str) -> str:
    """Whatever its case, and however its accents are written: macOS takes them apart."""
    # No name is that long, and a client's may be very long.
    return unicodedata.normalize("NFC", name[: 4 * _MAX_NAME_BYTES].casefold())


def one_line(text: str) -> str:
    """A transcript as the stage gets it, whether it came in a form or from an editor."""
    return " ".join(text.split())


def check_name(name: str) -> None:
    """It has to do as a file's name, also where it is only kept in memory."""
    if not 0 < len(name[: _MAX_NAME_BYTES + 1].encode()) <= _MAX_NAME_BYTES:
        raise invalid(f"'name' must have from 1 to {_MAX_NAME_BYTES} bytes", "name")
    if name.startswith(".") or not name.isprintable() or any(c in _NOT_IN_NAMES for c in name):
        rule = f"be printable, not begin with a dot, and have none of {_NOT_IN_NAMES}"
        raise invalid(f"'name' must {rule}; got {name!r}", "name")


def check_room(sizes: Collection[int], voice: Voice, most_bytes: float = MAX_VOICES_BYTES) -> None:
    if len(sizes) >= MAX_VOICES:
        why = f"there are {len(sizes)} voices, and the limit is {MAX_VOICES}"
    elif sum(sizes) + voice.size > most_bytes:
        why = f"the voices would be over their limit of {most_bytes / MIB:g} MiB in all"
    else:
        return
    # Not RESOURCE_EXHAUSTED, at which clients try again.
    raise MeshError(StatusCode.FAILED_PRECONDITION, f"{why}; delete one first")


def taken(name: str) -> MeshError:
    message = f"the name {name!r} is taken; delete that voice first, or choose another name"
    return MeshError(StatusCode.ALREADY_EXISTS, message, param="name")
