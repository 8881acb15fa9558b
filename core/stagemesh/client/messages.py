"""What the two clients share: building a request's messages and reading its responses."""

from __future__ import annotations

import logging
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from stagemesh.chunk import INTERRUPTED, Chunk
from stagemesh.errors import MeshError, invalid
from stagemesh.limits import MIB
from stagemesh.v1.mesh_pb2 import (
    PRIORITY_HIGH,
    PRIORITY_LOW,
    PRIORITY_UNSPECIFIED,
    ConverseRequest,
    GenerateRequest,
    Interrupt,
    Summary,
)
from stagemesh.wire import codec, splice
from stagemesh.wire.channels import CLIENT_OPTIONS
from stagemesh.wire.fragments import FRAGMENT_BYTES, Assembler, Packer, check_chunk_size
from stagemesh.wire.security import TOKEN_VARIABLE, bearer, checked_token, read_token
from stagemesh.wire.status import was_dropped
from stagemesh.wire.values import Encoder

log = logging.getLogger(__name__)

Params = Mapping[str, Mapping[str, Any]]

# Half a minute of speech. One message is quicker than a stream, whose end has to be confirmed.
WHOLE_INPUT_BYTES = MIB
# A call's end may overtake the GOAWAY, and then the next call crosses it too.
_MOST_RESENDS = 3
PRIORITY_NAMES = {"low": PRIORITY_LOW, "normal": PRIORITY_UNSPECIFIED, "high": PRIORITY_HIGH}


class Connection:
    """How to reach a coordinator. `tls` is True for the system's authorities, or a CA's file."""

    def __init__(self, address: str, token: str | None, tls: bool | str | os.PathLike[str]) -> None:
        self.address = address
        token = read_token(None, TOKEN_VARIABLE) if token is None else checked_token(token, "token")
        self._metadata = bearer(token)
        self._credentials = None
        if tls:
            authority = None if tls is True else Path(tls).read_bytes()
            self._credentials = grpc.ssl_channel_credentials(authority)

    def _open_channel(self, api: Any) -> Any:
        if self._credentials is None:
            return api.insecure_channel(self.address, CLIENT_OPTIONS)
        return api.secure_channel(self.address, self._credentials, CLIENT_OPTIONS)

    def _options(self, timeout: float | None, traceparent: str = "") -> dict[str, Any]:
        trace = (("traceparent", traceparent),) if traceparent else ()
        return {"timeout": timeout, "metadata": self._metadata + trace}


def opening(
    outputs: Iterable[str] | str | None,
    params: Params | None,
    entry: str,
    request_id: str,
    model: str = "",
    priority: str = "normal",
) -> GenerateRequest:
    """A request that still lacks its input."""
    if not isinstance(priority, str) or priority not in PRIORITY_NAMES:
        raise invalid(f"priority is 'low', 'normal' or 'high', got {priority!r:.80}", "priority")
    request = GenerateRequest(
        outputs=[outputs] if isinstance(outputs, str) else outputs,
        entry=entry,
        model=model,
        priority=PRIORITY_NAMES[priority],
        request_id=request_id or os.urandom(16).hex(),
    )
    add_params(params or {}, request.params)
    return request


def add_params(params: Params, by_stage: Any) -> None:
    for stage, values in params.items():
        if not isinstance(values, Mapping):
            raise invalid(f"params go by stage, as in {{'STAGE': {{'{stage}': ...}}}}", "params")
        fields = by_stage[stage].fields
        for name, value in values.items():
            try:
                Encoder(ordered=True).fields({name: value}, fields)
            except (TypeError, ValueError) as error:
                raise invalid(f"params of '{stage}': {error}", str(name)) from error


class Input(NamedTuple):
    payload: splice.Payload
    segment_end: bool


def encode_input(item: str | Chunk) -> Input:
    chunk = Chunk(text=item) if isinstance(item, str) else item
    if not isinstance(chunk, Chunk):
        raise invalid(f"an input is a string or a Chunk, got {type(item).__name__}")
    detached: list[Any] = []
    try:
        message = codec.encode(chunk, detached)
        message.to.extend([chunk.to] if isinstance(chunk.to, str) else chunk.to or ())
        payload = message.SerializeToString()
        return Input(codec.inline(payload, detached) if detached else payload, message.segment_end)
    except (TypeError, ValueError) as error:
        raise invalid(str(error)) from error


def add_whole_input(request: GenerateRequest, inputs: Any) -> Iterable[Any] | None:
    """Puts input that is all here and small into `request`. Else returns what to stream."""
    if isinstance(inputs, str | Chunk):
        inputs = [inputs]
    if not isinstance(inputs, list | tuple):
        if isinstance(inputs, bytes | Mapping) or not (
            hasattr(inputs, "__iter__") or hasattr(inputs, "__aiter__")
        ):
            raise invalid(f"input is a string, a Chunk or several, got {type(inputs).__name__}")
        return inputs
    encoded = [encode_input(item) for item in inputs]
    if sum(len(each.payload) + 4 for each in encoded) > WHOLE_INPUT_BYTES:
        return encoded
    request.inputs.extend([codec.parse(each.payload) for each in encoded])
    return None


def converse_opening(request: GenerateRequest) -> ConverseRequest:
    return ConverseRequest.FromString(request.SerializeToString())


class Outgoing:
    """The sending side of a Converse call, as far as the two clients share it."""

    def __init__(self) -> None:
        self.is_open = True
        self._turns = 0

    def messages(self, item: str | Chunk | Input) -> Iterator[ConverseRequest]:
        payload, segment_end = item if isinstance(item, Input) else encode_input(item)
        if len(payload) <= FRAGMENT_BYTES:
            self._turns += segment_end
            yield ConverseRequest(inputs=[codec.parse(payload)])
            return
        check_chunk_size(len(payload))
        packer = Packer()
        packer.queue.append(payload)
        while packer.queue:
            fragment = packer.take()[1]
            self._turns += segment_end and not packer.queue
            yield ConverseRequest(fragment=fragment)

    def interruption(self, heard: str) -> ConverseRequest | None:
        """For the last turn that was closed, if one was."""
        if not self.is_open:
            raise _input_has_ended()
        if not self._turns:
            return None
        return ConverseRequest(interrupt=Interrupt(turn=self._turns - 1, heard=heard))


def _input_has_ended() -> MeshError:
    message = "only a conversation whose input is still open can be interrupted; use cancel()"
    return MeshError(grpc.StatusCode.FAILED_PRECONDITION, message)


class Resend:
    """Makes a Generate call anew, within the time that the first one had."""

    def __init__(self, method: Any, request: GenerateRequest, options: dict[str, Any]) -> None:
        self._method, self._request, self._options = method, request, options
        self._began, self._count = time.monotonic(), 0

    def call(self) -> Any:
        """None once it has been tried often enough, or if the client has been closed."""
        self._count += 1
        if self._count > _MOST_RESENDS:
            return None
        if (left := self._options["timeout"]) is not None:
            left -= time.monotonic() - self._began
        try:
            return self._method(self._request, **self._options | {"timeout": left})
        except (ValueError, grpc.aio.UsageError):
            return None


class Responses:
    """One request's output. `summary` has its usage and timings once it has been read whole."""

    def __init__(self, request_id: str) -> None:
        self.request_id = request_id
        self.summary: Summary | None = None
        self._chunks: deque[Chunk] = deque()
        self._assembler = Assembler()
        self._call: Any = None
        self._cancelled = False
        self._sender: Any = None
        self._first_wanted_turn = 0
        # Only for a whole input, and until the server has said anything.
        self._resend: Resend | None = None

    def cancel(self) -> None:
        """Stops the request in every stage. Iteration ends after the chunks already received."""
        self._cancelled = True
        self._call.cancel()

    def interrupt(self, heard: str = "") -> bool:
        """Stops the answer to the last turn that was sent, and keeps the conversation.

        The history keeps `heard` in place of that answer. Of its chunks, only those that close
        the turn are still to come, with the finish_reason "interrupted".

        False if no turn has been sent, and then nothing happens. A turn counts as sent once the
        stream has taken its last chunk from the input, which is a moment after it was queued.
        """
        if self._sender is None:
            raise _input_has_ended()
        if (turn := self._sender.interrupt(heard)) is None:
            # Not `warnings.warn`, which a program may have turned into an exception.
            log.warning("interrupt() stopped nothing, because no turn has been sent yet")
            return False
        self._first_wanted_turn = turn + 1
        return True

    def _is_sent_again(self, error: MeshError) -> bool:
        call = self._resend.call() if self._resend and was_dropped(error) else None
        if call is None:
            return False
        self._call = call
        if self._cancelled:  # By another thread, meanwhile.
            self._call.cancel()
        return True

    def _read(self, response: Any) -> None:
        self._resend = None
        self._chunks.extend([codec.decode(message) for message in response.chunks])
        if response.HasField("fragment") and (whole := self._assembler.add(response.fragment)):
            self._chunks.append(codec.load(whole))
        if response.HasField("summary"):
            self.summary = response.summary

    def _take(self) -> Chunk | None:
        while self._chunks:
            chunk = self._chunks.popleft()
            if chunk.turn >= self._first_wanted_turn:
                return chunk
            if chunk.segment_end:
                return Chunk(
                    segment_end=True,
                    finish_reason=INTERRUPTED,
                    turn=chunk.turn,
                    source=chunk.source,
                )
        return None
