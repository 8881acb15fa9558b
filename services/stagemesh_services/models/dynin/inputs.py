"""Reads a request's turns: text or messages, with images or speech units."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stagemesh import Chunk, Image
from stagemesh.errors import invalid
from stagemesh.limits import MIB
from stagemesh_services.kit.turns import Message, TurnReader
from stagemesh_services.models.dynin.prompts import SPEECH_UNITS

_MAX_IMAGE_MIB = 512


@dataclass
class Turn:
    text: str = ""
    messages: list[Message] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)
    units: list[int] = field(default_factory=list)
    number: int = 0


async def read_inputs(
    inputs: AsyncIterator[Chunk], context: int, longest_token: int, unfinished: list[Message]
) -> AsyncIterator[Turn]:
    """`unfinished` has the messages of a half-read turn, for the call after an interruption."""
    turn, image_bytes = Turn(), 0

    async def without_media() -> AsyncIterator[Chunk]:
        nonlocal image_bytes
        if unfinished:
            yield Chunk(messages=list(unfinished))
        async for chunk in inputs:
            _refuse_others(chunk)
            if chunk.image is not None:
                turn.images.append(chunk.image)
                image_bytes += len(chunk.image.data)
                if image_bytes > _MAX_IMAGE_MIB * MIB:
                    raise invalid(f"a turn's images take more than {_MAX_IMAGE_MIB} MiB")
            if "speech_units" in chunk.data:
                turn.units += _units(chunk.data["speech_units"], context - len(turn.units))
            turn.number = chunk.turn
            unfinished.extend(chunk.messages)
            yield Chunk(text=chunk.text, messages=chunk.messages, segment_end=chunk.segment_end)

    reader = TurnReader(without_media(), context, longest_token, keep_data=False, early=False)
    while words := await reader.next_turn():
        turn.text, turn.messages = "".join(words.texts), words.messages
        unfinished.clear()
        yield turn
        turn, image_bytes = Turn(), 0


def _refuse_others(chunk: Chunk) -> None:
    if chunk.audio is not None:
        raise invalid(
            "this model takes speech as units, not as a waveform: its speech encoder needs an "
            "environment of its own. Run the EMOVA speech tokenizer there, and send its result "
            "as data={'speech_units': [...]}"
        )
    if chunk.embeds is not None or (chunk.token_ids and not chunk.text):
        what = "token_ids" if chunk.embeds is None else "embeds"
        raise invalid(f"this stage takes text, messages, images and speech_units, but got {what}")
    if unknown := sorted(chunk.data.keys() - {"speech_units"}):
        raise invalid(f"the only data taken here is speech_units, got {unknown[0]!r:.80}")


def _units(value: Any, room: int) -> list[int]:
    if isinstance(value, np.ndarray) and value.size in value.shape:  # [n] or [1, n]
        value = value.ravel()[: room + 1].tolist()
    if not isinstance(value, list) or not value:
        raise invalid("speech_units must be a list or a one-row tensor of integers, and not empty")
    if len(value) > room:
        raise invalid("there are more speech_units than the context holds")
    return checked_codes("speech_units", value, SPEECH_UNITS)


def checked_codes(what: str, codes: list[Any], size: int) -> list[int]:
    for code in codes:
        if type(code) is not int or not 0 <= code < size:
            raise invalid(f"{what} must be integers from 0 to {size - 1}, got {code!r:.80}")
    return codes
