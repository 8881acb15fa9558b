"""What coordinators and workers both serve: gRPC with health and reflection, and HTTP."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from prometheus_client import CONTENT_TYPE_LATEST

from stagemesh.process.descriptors import Idle, Room
from stagemesh.process.grpc_calls import Handler
from stagemesh.process.grpc_port import GrpcPort
from stagemesh.process.http_port import HttpPort
from stagemesh.process.open_services import HEALTH, REFLECTION, Health, Reflection
from stagemesh.process.sockets import ListenError
from stagemesh.wire.security import NO_TOKEN, Security, is_authorized

__all__ = ["ListenError", "Server"]

# For a request that was on its way when its client was told to go elsewhere.
_MOMENT_SECONDS = 0.25
# For the GOAWAY to leave. A link's word may take a quicker way.
_GOAWAY_SECONDS = 0.05


class Server:
    """Serves `service` from the like-named methods of `servicer`, which may raise MeshError.

    Callers need one of `tokens`, if there are any. `peer_tokens` makes it a worker's server: they
    take the place of `tokens` for Link, and its TLS is mutual.
    """

    def __init__(
        self,
        service: ServiceDescriptor,
        servicer: object,
        metrics: Callable[[], Awaitable[bytes]],
        security: Security,
        tokens: tuple[str, ...],
        peer_tokens: tuple[str, ...] | None = None,
    ) -> None:
        self.address = ""
        self.http_address = ""
        # Routes may be added before `start`. All need a token, but for those in `open_paths`.
        self.app = web.Application(middlewares=[self._authorize])
        self.app.router.add_get("/metrics", self._get_metrics)
        self.app.router.add_get("/healthz", self._get_health)
        self.app.router.add_get("/readyz", self._get_ready)
        self.open_paths = {"/healthz", "/readyz"}
        self._metrics = metrics
        self._tokens = tokens
        self._peer_tokens = peer_tokens
        self._health = Health()
        is_worker = peer_tokens is not None
        self._grpc = GrpcPort(security.server_credentials(mutual=is_worker), is_worker)
        self._http = HttpPort(self.app, security.http_context())
        self.add_service(service, servicer)

    def add_service(self, service: ServiceDescriptor, servicer: object) -> None:
        self._health.services.append(service.full_name)
        for method in service.methods:
            self.add_method(method, getattr(servicer, method.name.lower()))

    def add_method(self, method: MethodDescriptor, function: Handler) -> None:
        """A function whose client streams takes its messages from `context.read()`."""
        tokens, from_peers = self._tokens, self._peer_tokens is not None and method.name == "Link"
        # A worker that asks peers for no token has let them in by certificate, or lets anyone.
        if self._peer_tokens is not None and (from_peers or not self._peer_tokens):
            tokens = self._peer_tokens
        self._grpc.methods.add(method, function, tokens, from_peers)

    async def start(self, listen: str, http: str | None, is_shared: bool = False) -> None:
        """With `is_shared`, other processes listen there too, and their parent has reserved it."""
        add, health = self._grpc.methods.add, self._health
        add(HEALTH.methods_by_name["Check"], health.check, None)
        add(HEALTH.methods_by_name["Watch"], health.watch, None)
        add(REFLECTION.methods[0], Reflection(health.services).answer, None)
        room = Room(has_http=bool(http))
        await self._grpc.start(listen, room, is_shared)
        try:
            if http:
                await self._http.start(http, room, is_shared)
        except ListenError:
            await self._grpc.stop()
            raise
        self.address, self.http_address = self._grpc.address, self._http.address

    async def set_ready(self, ready: bool) -> None:
        self._health.set_ready(ready)

    async def send_clients_away(
        self, tell_links: Callable[[], None], keeps_ports: bool = True
    ) -> None:
        """Tells them to use another server from now on. What they have begun goes on.

        A client that leaves its link makes plain calls, which must not cross the GOAWAY.
        Without `keeps_ports`, new connections go to the other processes that share them.
        """
        grpc, http = self._grpc, self._http
        grpc.methods.is_draining = http.is_draining = True
        if not keeps_ports:
            await http.stop_listening()
        connections: list[Idle] = [*grpc.connections.values(), *http.connections]
        if not keeps_ports or any(each.is_trusted for each in connections):
            await grpc.send_clients_away(keeps_ports)
            await asyncio.sleep(_GOAWAY_SECONDS)
            tell_links()
            await asyncio.sleep(_MOMENT_SECONDS)
            http.close_unused()

    async def delivered(self) -> None:
        """Returns when no request is on its way in, and no answer on its way out."""
        self._grpc.methods.is_draining = self._http.is_draining = True
        while self._grpc.is_busy or self._http.is_busy:
            await asyncio.sleep(0.02)

    async def stop(self) -> None:
        await asyncio.gather(self._grpc.stop(), self._http.stop())

    @web.middleware
    async def _authorize(self, request: Any, handler: Any) -> web.StreamResponse:
        if request.path not in self.open_paths:
            if not is_authorized(request.headers.get("Authorization", ""), self._tokens):
                raise web.HTTPUnauthorized(text=NO_TOKEN, headers={"WWW-Authenticate": "Bearer"})
            if request.match_info.http_exception is None:
                request.protocol.trust()
        return await handler(request)

    async def _get_metrics(self, _: web.Request) -> web.Response:
        body = await self._metrics()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _get_health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _get_ready(self, _: web.Request) -> web.Response:
        if self._health.is_ready:
            return web.Response(text="ready\n")
        return web.Response(text="not ready\n", status=503)
