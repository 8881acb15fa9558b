"""One HTTP request's way into the mesh."""

from __future__ import annotations

import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from aiohttp import web

from stagemesh.chunk import Chunk
from stagemesh.errors import MeshError, exhausted
from stagemesh.limits import MIB
from stagemesh.v1.mesh_pb2 import GenerateRequest, Summary
from stagemesh.v1.stage_pb2 import EncodedResponse
from stagemesh.wire import codec, splice
from stagemesh.wire.fragments import Assembler
from stagemesh.wire.values import Encoder
from stagemesh_coordinator.http.body import BodyFields
from stagemesh_coordinator.http.errors import ApiError
from stagemesh_coordinator.http.memory import Memory
from stagemesh_coordinator.http.options import Params
from stagemesh_coordinator.http.roles import Roles
from stagemesh_coordinator.mesh.service import MeshService

# Gets whatever output is ready. The stages are held back until it returns.
Receiver = Callable[[list[Chunk]], Awaitable[None]]

MAX_HELD_MIB = 256


class Gateway:
    def __init__(self, service: MeshService, roles: Roles) -> None:
        self.service = service
        self.roles = roles
        self.memory = Memory()
        self.started = int(time.time())

    def check_model(self, name: str) -> None:
        pipeline = self.roles.pipeline
        if name != pipeline.name and all(name != each.model for each in pipeline.stages.values()):
            message = f"the model {name!r:.80} does not exist; this server has '{pipeline.name}'"
            raise ApiError(message, "model", 404, "model_not_found")

    def caller(
        self, request: web.Request, fields: BodyFields, prefix: str, task: str = ""
    ) -> Caller:
        """Takes `model`, and gives the way into the pipeline that it chooses for `task`."""
        self.check_model(fields.take("model", str, self.roles.pipeline.name))
        traceparent = request.headers.get("traceparent", "")
        return Caller(self, self.roles, f"{prefix}-{uuid.uuid4().hex}", traceparent)


@dataclass
class Caller:
    """One HTTP request, whose requests to the mesh run one after another under one id."""

    gateway: Gateway
    roles: Roles
    id: str
    traceparent: str
    # What may still be collected for a response that is sent whole.
    room: int = MAX_HELD_MIB * MIB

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
        request = GenerateRequest(request_id=self.id, entry=entry, outputs=outputs)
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
            with self.gateway.service.admitted(request, self.traceparent, None) as call:
                for message in messages:
                    call.put_input(message)
                call.end_input()
                await call.replies.deliver(write)
        except MeshError as error:
            raise ApiError.of(error) from None
        return summary
