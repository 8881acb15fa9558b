"""The gRPC services that need no token: health and reflection."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection, reflection_pb2

from stagemesh.errors import MeshError

HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
REFLECTION = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]


class Health:
    """gRPC's own writes under a lock, so one watcher that does not read would block a drain."""

    def __init__(self) -> None:
        self.is_ready = False
        self.services: list[str] = []
        self._changed = asyncio.Event()

    def set_ready(self, is_ready: bool) -> None:
        self.is_ready = is_ready
        self._changed.set()
        self._changed.clear()

    def _response(self, service: str) -> HealthCheckResponse:
        if service and service not in self.services:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self.is_ready else "NOT_SERVING")

    async def check(self, request: HealthCheckRequest, context: Any) -> HealthCheckResponse:
        response = self._response(request.service)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            raise MeshError(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return response

    async def watch(self, request: HealthCheckRequest, context: Any) -> None:
        last = None
        while True:
            while (response := self._response(request.service)) == last:
                await self._changed.wait()
            await context.write(last := response)


class Reflection:
    def __init__(self, services: Iterable[str]) -> None:
        names = (*services, HEALTH.full_name, REFLECTION.full_name)
        self._servicer = reflection.aio.ReflectionServicer(names)

    async def answer(self, requests: Any, context: Any) -> None:
        async def read() -> AsyncIterator[Any]:
            while (request := await context.read()) is not grpc.aio.EOF:
                yield request

        async for response in self._servicer.ServerReflectionInfo(read(), context):
            await context.write(response)
