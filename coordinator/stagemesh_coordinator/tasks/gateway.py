"""The way into the mesh of an HTTP request, or of a live session's turn."""

from __future__ import annotations

import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from aiohttp import web

from stagemesh.chunk import Chunk
from stagemesh.errors import MeshError, exhausted
from stagemesh.limits import MIB
from stagemesh.v1.mesh_pb2 import PRIORITY_UNSPECIFIED, GenerateRequest, Priority, Summary
from stagemesh.v1.stage_pb2 import EncodedResponse
from stagemesh.wire import codec, splice
from stagemesh.wire.fragments import Assembler
from stagemesh.wire.values import Encoder
from stagemesh_coordinator.mesh.choosing import listed, named, undecided
from stagemesh_coordinator.mesh.served import ServedPipeline
from stagemesh_coordinator.mesh.service import MeshService
from stagemesh_coordinator.replicas.membership import Affinity
from stagemesh_coordinator.tasks.claims import client_of, priority_of
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.memory import Memory
from stagemesh_coordinator.tasks.options import Params
from stagemesh_coordinator.tasks.roles import Roles, cannot

# Gets whatever output is ready. The stages are held back until it returns.
Receiver = Callable[[list[Chunk]], Awaitable[None]]

MAX_HELD_MIB = 256
_STORED_RESPONSE_CHARACTERS = 128 * MIB


class Gateway:
    def __init__(self, service: MeshService) -> None:
        self.service = service
        # Of all the pipelines. A key whose text depends on the pipeline has to hold its name.
        self.memory = Memory()
        self.responses = Memory(_STORED_RESPONSE_CHARACTERS)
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
        return Caller(self, roles, knows_model, id, traceparent, client, priority)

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
    # What may still be collected for a response that is sent whole.
    room: int = MAX_HELD_MIB * MIB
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
    ) -> Summary:
        """`holds` says that `receive` keeps what it gets, which puts the output under a limit."""
        model = self.roles.pipeline.name
        request = GenerateRequest(
            request_id=self.id, entry=entry, outputs=outputs, model=model, priority=self.priority
        )
        try:
            messages = [codec.encode(chunk) for chunk in inputs]
            for stage, values in params.items():
                Encoder(ordered=True).fields(values, request.params[stage].fields)
        except (TypeError, ValueError) as error:
            raise ApiError(f"the request cannot be sent to a stage: {error}") from None
        assembler, summary = Assembler(), Summary()

        async def write(response: EncodedResponse) -> None:
            payloads: list[splice.Payload] = list(response.chunks)
            if response.HasField("fragment") and (whole := assembler.add(response.fragment)):
                payloads.append(whole)
            self.room -= sum(map(len, payloads)) if holds else 0
            if self.room < 0:
                raise exhausted(f"a response that is not streamed holds at most {MAX_HELD_MIB} MiB")
            summary.MergeFrom(response.summary)
            if payloads:
                await receive([codec.load(payload) for payload in payloads])

        try:
            with self.gateway.service.admitted(
                request, self.traceparent, None, self.client, self.affinity
            ) as call:
                call.put_whole_input(messages)
                await call.replies.deliver(write)
        except MeshError as error:
            raise ApiError.of(error) from None
        return summary
