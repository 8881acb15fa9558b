"""What travels from the backbone to a decoder, and the transforms that stage configs name.

A payload is a turn's codes as `token_ids`, without any offset. Its `data` has their `modality`,
"image" or "audio", the request's `seed`, and for whole speech the `text` that it says.
"""

from __future__ import annotations

from collections.abc import AsyncIterator

from stagemesh import Chunk, Request, invalid

# The key of `data` that marks finished text, pictures and sound, and says which. No decoder's work.
ANSWER = "answer"
MAX_CODES = 4096


async def payloads(chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
    """One chunk for each turn, with all its ids and with later data over earlier."""
    whole = Chunk()
    async for chunk in chunks:
        whole.token_ids += chunk.token_ids
        whole.data |= chunk.data
        whole.finish_reason = chunk.finish_reason or whole.finish_reason
        if ANSWER not in chunk.data:
            others = chunk.text, chunk.messages, chunk.image, chunk.audio, chunk.video
            if not chunk.token_ids and any(others):
                raise invalid("a decoder takes only codes, as token_ids")
            if len(whole.token_ids) > MAX_CODES:
                raise invalid(f"a turn has at most {MAX_CODES} codes")
        if chunk.segment_end:
            whole.segment_end = True
            yield whole
            whole = Chunk()
    if whole.token_ids or whole.data:
        yield whole


async def send_full_payload(request: Request) -> AsyncIterator[Chunk]:
    """The producer's side: sends a turn once it is whole, and of one without ids only its end."""
    async for payload in payloads(request.inputs):
        if payload.token_ids or ANSWER in payload.data:
            yield payload
        elif payload.segment_end:
            yield Chunk(segment_end=True)


async def receive_payload(request: Request) -> AsyncIterator[Chunk]:
    """The consumer's side: a payload that has no ids is an error."""
    async for payload in payloads(request.inputs):
        if payload.data and not payload.token_ids and ANSWER not in payload.data:
            raise invalid("a decoder takes codes as token_ids, and got none")
        yield payload


def check_wanted(request: Request, made: str) -> None:
    """Refuses a result that nobody gets. A later stage may turn it into any output."""
    is_last = request.targets <= {"client"}
    if is_last and request.outputs and made not in request.outputs:
        raise invalid(f"the task makes {made!s:.80}, which is not a requested output")
