"""What coordinators and workers both serve: gRPC with health and reflection, and HTTP."""

from __future__ import annotations

import socket
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from aiohttp import web
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CONTENT_TYPE_LATEST

from stagemesh.errors import MeshError, invalid
from stagemesh.wire.channels import SERVER_OPTIONS, join_address, split_address
from stagemesh.wire.security import Security, is_authorized
from stagemesh.wire.status import abort

_HANDLER_KINDS: dict[tuple[bool, bool], Any] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


class ListenError(Exception):
    """An address could not be bound."""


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
        self._ready = False
        self._metrics = metrics
        self._security = security
        self._tokens = tokens
        self._credentials = security.server_credentials(mutual=peer_tokens is not None)
        self._services: list[str] = []
        self._http: web.AppRunner | None = None
        self._health = health.aio.HealthServicer()
        self._peer_tokens = peer_tokens
        self._methods = _Methods()
        self.add_service(service, servicer)
        self._grpc = grpc.aio.server(handlers=[self._methods], options=SERVER_OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)

    def add_service(self, service: ServiceDescriptor, servicer: object) -> None:
        self._services.append(service.full_name)
        for method in service.methods:
            self.add_method(method, getattr(servicer, method.name.lower()))

    def add_method(self, method: MethodDescriptor, function: Callable[..., Awaitable[Any]]) -> None:
        tokens = self._tokens
        # A worker that asks peers for no token has let them in by certificate, or lets anyone.
        if self._peer_tokens is not None and (method.name == "Link" or not self._peer_tokens):
            tokens = self._peer_tokens
        path = f"/{method.containing_service.full_name}/{method.name}"
        self._methods.by_path[path] = (_handler(method, function), tokens)

    async def start(self, listen: str, http: str | None) -> None:
        names = (*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self._grpc)
        await self.set_ready(False)
        # gRPC does not say why it cannot bind, so a socket of our own finds out first.
        _bind(listen).close()
        if self._credentials is None:
            port = self._grpc.add_insecure_port(listen)
        else:
            port = self._grpc.add_secure_port(listen, self._credentials)
        self.address = join_address(split_address(listen)[0], port)
        if http:
            bound = _bind(http)
            self.http_address = join_address(split_address(http)[0], bound.getsockname()[1])
            self._http = web.AppRunner(
                self.app, access_log=None, shutdown_timeout=1, handler_cancellation=True
            )
            await self._http.setup()
            await web.SockSite(self._http, bound, ssl_context=self._security.http_context()).start()
        await self._grpc.start()

    async def set_ready(self, ready: bool) -> None:
        self._ready = ready
        statuses = health_pb2.HealthCheckResponse
        for name in ("", *self._services):
            await self._health.set(name, statuses.SERVING if ready else statuses.NOT_SERVING)

    async def stop(self) -> None:
        # The grace lets the last statuses leave.
        await self._grpc.stop(0.5)
        if self._http is not None:
            await self._http.cleanup()

    @web.middleware
    async def _authorize(self, request: web.Request, handler: Any) -> web.StreamResponse:
        header = request.headers.get("Authorization", "")
        if request.path not in self.open_paths and not is_authorized(header, self._tokens):
            raise web.HTTPUnauthorized(text=_NO_TOKEN, headers={"WWW-Authenticate": "Bearer"})
        return await handler(request)

    async def _get_metrics(self, _: web.Request) -> web.Response:
        body = await self._metrics()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _get_health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _get_ready(self, _: web.Request) -> web.Response:
        if self._ready:
            return web.Response(text="ready\n")
        return web.Response(text="not ready\n", status=503)


_NO_TOKEN = "the bearer token is missing or wrong"


def _bind(address: str) -> socket.socket:
    try:
        host, port = split_address(address)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, ValueError) as error:
        raise ListenError(f"cannot listen on {address}: {error}") from None


class _Methods(grpc.GenericRpcHandler):
    """Checks the token while picking the handler, which is before a stranger's message is read."""

    def __init__(self) -> None:
        self.by_path: dict[str, tuple[Any, tuple[str, ...]]] = {}

    def service(self, handler_call_details: Any) -> Any:
        handler, tokens = self.by_path.get(handler_call_details.method, (None, ()))
        if tokens:
            header = dict(handler_call_details.invocation_metadata).get("authorization", "")
            if not is_authorized(header, tokens):
                return grpc.stream_stream_rpc_method_handler(_refuse)
        return handler


async def _refuse(_: Any, context: grpc.aio.ServicerContext) -> None:
    await abort(context, MeshError(grpc.StatusCode.UNAUTHENTICATED, _NO_TOKEN))


def _handler(method: Any, function: Callable[..., Awaitable[Any]]) -> Any:
    parse = message_factory.GetMessageClass(method.input_type).FromString

    async def handle(request: Any, context: grpc.aio.ServicerContext) -> Any:
        try:
            # Parsed here, where bytes that are no message can be given their proper status.
            return await function(request if method.client_streaming else parse(request), context)
        except DecodeError as error:
            await abort(context, invalid(f"the message is malformed or too deeply nested: {error}"))
        except MeshError as error:
            await abort(context, error)
        except grpc.aio.BaseError:
            return None  # The caller has left, or the server is stopping.

    return _HANDLER_KINDS[method.client_streaming, method.server_streaming](
        handle,
        parse if method.client_streaming else None,
        # Not the declared type's serializer: a stream may write an EncodedResponse instead.
        lambda message: message.SerializeToString(),
    )
