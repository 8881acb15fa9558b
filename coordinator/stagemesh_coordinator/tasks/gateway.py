"""The way into the mesh of an HTTP request, or of a live session's turn."""

from __future__ import annotations

import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from aiohttp import web

from stagemesh.budget import BUDGET, Hold
from stagemesh.chunk import Chunk
from stagemesh.errors import MeshError
from stagemesh.limits import MIB
from stagemesh.v1 import chunk_pb2
from stagemesh.v1.mesh_pb2 import PRIORITY_UNSPECIFIED, GenerateRequest, Priority, Summary
from stagemesh.v1.stage_pb2 import EncodedResponse
from stagemesh.wire import codec, splice, tokens
from stagemesh.wire.fragments import Assembler
from stagemesh.wire.values import Encoder
from stagemesh_coordinator.mesh.choosing import listed, named, undecided
from stagemesh_coordinator.mesh.declared import Declared
from stagemesh_coordinator.mesh.served import ServedPipeline
from stagemesh_coordinator.mesh.service import MeshService
from stagemesh_coordinator.replicas.membership import Affinity
from stagemesh_coordinator.tasks.account import ACCOUNT, Account
from stagemesh_coordinator.tasks.bulk import gently, size_of
from stagemesh_coordinator.tasks.claims import client_of, priority_of
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.memory import Memory, Texts
from stagemesh_coordinator.tasks.options import Params, with_files
from stagemesh_coordinator.tasks.roles import Roles, cannot

# Gets whatever output is ready. The stages are held back until it returns.
Receiver = Callable[[list[Chunk]], Awaitable[None]]
# Gets, without waiting and in no task, a chunk of the first output that says nothing but its text.
# If it returns False, the chunk goes to the Receiver.
TextTaker = Callable[[str], bool]

REMEMBERED_SECONDS = 3600
_STORED_SECONDS = 24 * 3600
_STORED_RESPONSE_CHARACTERS = 128 * MIB
# What keeping a chunk's text takes, beside its characters.
_PIECE_BYTES = 64


def new_memories() -> tuple[Memory, Memory]:
    """For transcripts, and for stored responses."""
    memory = Memory(REMEMBERED_SECONDS)
    responses = Memory(_STORED_SECONDS, _STORED_RESPONSE_CHARACTERS)
    BUDGET.caches += [responses.forget_oldest, memory.forget_oldest]
    return memory, responses


class Gateway:
    def __init__(self, service: MeshService, memories: tuple[Texts, Texts] | None = None) -> None:
        self.service = service
        # Of all the pipelines. A key whose text depends on the pipeline has to hold its name.
        self.memory, self.responses = memories or new_memories()
        self.started = int(time.time())

    def caller(
        self, request: web.Request, fields: BodyFields, prefix: str, task: str = ""
    ) -> Caller:
        """Takes `model`, and gives the way into the pipeline that it chooses for `task`."""
        model = fields.take("model", str, "")
        roles = Roles(self.choose(model, task).membership)
        knows_model = bool(named(self.service.served, model))
        traceparent = request.headers.get("traceparent", "")
        id = f"{prefix}-{uuid.uuid4().hex}"
        client, priority = client_of(request, fields), priority_of(request, fields)
        return Caller(self, roles, knows_model, id, traceparent, client, priority, request[ACCOUNT])

    def choose(self, model: str, task: str = "") -> ServedPipeline:
        """The pipeline that `model` names, or else the only one that can do `task`.

        That goes by what stages have declared, also if they are down now.
        """
        matches = named(self.service.served, model)
        candidates = matches or self.service.served
        if len(candidates) == 1:
            return candidates[0]
        able = [each for each in candidates if not task or Roles(each.membership).find(task)]
        if len(able) > 1:
            message = undecided(model, bool(matches), able).message
            raise ApiError(message, "model", 404, "model_not_found")
        for each in candidates:
            if each not in able and Roles(each.membership).may_yet(task):
                message = f"the pipeline '{each.name}' has not loaded, and may be the one for this"
                raise ApiError(f"{message}; try again, or set `model`", "model", 503, "unavailable")
        if not able:
            raise cannot(f"none of the pipelines {listed(candidates)} can", task)
        return able[0]


@dataclass
class Caller:
    """An HTTP request or a live answer, whose requests to the mesh run in turn under one id."""

    gateway: Gateway
    roles: Roles
    # Whether `model` was one of our names, and not a stranger's such as "whisper-1".
    knows_model: bool
    id: str
    traceparent: str
    # The same for all that one client or one live session asks.
    client: int
    priority: Priority = PRIORITY_UNSPECIFIED
    account: Account = field(default_factory=Account)
    affinity: Affinity | None = None

    @property
    def headers(self) -> dict[str, str]:
        return {"X-Request-Id": self.id}

    async def run(
        self,
        inputs: Sequence[Chunk],
        entry: str,
        outputs: Sequence[str],
        params: Params,
        receive: Receiver,
        holds: bool,
        take_text: TextTaker | None = None,
    ) -> Summary:
        """`holds` says that `receive` keeps what it gets, which puts the output under a limit."""
        model = self.roles.pipeline.name
        request = GenerateRequest(
            request_id=self.id, entry=entry, outputs=outputs, model=model, priority=self.priority
        )
        assembler, summary, account = Assembler(), Summary(), self.account
        signature = tokens.signature(outputs[0]) if take_text else b""

        async def write(response: EncodedResponse) -> None:
            payloads: list[splice.Payload] = list(response.chunks)
            joined = 0
            if response.HasField("fragment"):
                own.grow(size := len(response.fragment.data))
                account.collect(size if holds else 0)
                if whole := assembler.add(response.fragment):
                    payloads.append(whole)
                    joined = len(whole)
            summary.MergeFrom(response.summary)
            if not payloads:
                return
            chunks = [codec.load(payload) for payload in payloads]
            if holds:
                account.collect((size := sum(map(len, payloads))) - joined)
                extra = sum(size_of(chunk.data) for chunk in chunks if chunk.data)
                own.shrink(joined)
                (account.hold or own).grow(size + _PIECE_BYTES * len(chunks) + extra)
            await receive(chunks)
            if joined and not holds:
                own.shrink(joined)

        def at_once(payload: bytes) -> bool:
            assert take_text is not None
            if not ((text := tokens.only_text(payload, signature)) and take_text(text)):
                return False
            if holds:
                account.collect(len(payload))
                (account.hold or own).grow(len(payload) + _PIECE_BYTES)
            return True

        try:
            service, given = self.gateway.service, (inputs, params)
            declared = named(service.served, model)[0].declared
            messages, size = await gently(lambda: _encoded(request, *given, declared), given)
            await service.put_voices(request)
            admission = service.admitted(
                request, self.traceparent, None, self.client, self.affinity, account.began
            )
            with Hold() as own, admission as call:
                own.grow(size)
                call.put_whole_input(messages)
                del messages
                account.replies.add(call.replies)
                try:
                    await call.replies.deliver(write, at_once if take_text else None)
                finally:
                    account.replies.remove(call.replies)
        except MeshError as error:
            raise ApiError.of(error) from None
        return summary


def _encoded(
    request: GenerateRequest, inputs: Sequence[Chunk], params: Params, declared: Declared
) -> tuple[list[chunk_pb2.Chunk], int]:
    """Puts the params into the request. Gives the input, and the memory that the params take."""
    try:
        for stage, values in with_files(params, declared).items():
            Encoder(ordered=True).fields(values, request.params[stage].fields)
        return [codec.encode(chunk) for chunk in inputs], size_of(params)
    except (TypeError, ValueError) as error:
        raise ApiError(f"the request cannot be sent to a stage: {error}") from None
