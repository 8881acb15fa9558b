"""What coordinators and workers both serve: gRPC with health and reflection, and HTTP."""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from aiohttp import web
from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CONTENT_TYPE_LATEST

from stagemesh.errors import MeshError
from stagemesh.wire.channels import SERVER_OPTIONS, join_address, split_address
from stagemesh.wire.status import abort

_HANDLER_KINDS: dict[tuple[bool, bool], Any] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


class ListenError(Exception):
    """An address could not be bound."""


class Server:
    """Serves `service` from the like-named methods of `servicer`, which may raise MeshError."""

    def __init__(
        self, service: ServiceDescriptor, servicer: object, metrics: Callable[[], Awaitable[bytes]]
    ) -> None:
        self.address = ""
        self.http_address = ""
        self._ready = False
        self._metrics = metrics
        self._service = service.full_name
        self._http: web.AppRunner | None = None
        self._health = health.aio.HealthServicer()  # type: ignore[attr-defined]
        self._grpc = grpc.aio.server([], [_handlers(service, servicer)], options=SERVER_OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        names = (self._service, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self._grpc)

    async def start(self, listen: str, http: str | None) -> None:
        await self.set_ready(False)
        # gRPC does not say why it cannot bind, so a socket of our own finds out first.
        _bind(listen).close()
        self.address = join_address(split_address(listen)[0], self._grpc.add_insecure_port(listen))
        if http:
            bound = _bind(http)
            self.http_address = join_address(split_address(http)[0], bound.getsockname()[1])
            app = web.Application()
            app.router.add_get("/metrics", self._get_metrics)
            app.router.add_get("/healthz", self._get_health)
            app.router.add_get("/readyz", self._get_ready)
            self._http = web.AppRunner(app, access_log=None, shutdown_timeout=1)
            await self._http.setup()
            await web.SockSite(self._http, bound).start()
        await self._grpc.start()

    async def set_ready(self, ready: bool) -> None:
        self._ready = ready
        statuses = health_pb2.HealthCheckResponse
        for name in ("", self._service):
            await self._health.set(name, statuses.SERVING if ready else statuses.NOT_SERVING)

    async def stop(self) -> None:
        # The grace lets the last statuses leave.
        await self._grpc.stop(0.5)
        if self._http is not None:
            await self._http.cleanup()

    async def _get_metrics(self, _: web.Request) -> web.Response:
        body = await self._metrics()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _get_health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _get_ready(self, _: web.Request) -> web.Response:
        if self._ready:
            return web.Response(text="ready\n")
        return web.Response(text="not ready\n", status=503)


def _bind(address: str) -> socket.socket:
    try:
        host, port = split_address(address)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, ValueError) as error:
        raise ListenError(f"cannot listen on {address}: {error}") from None


def _handlers(service: ServiceDescriptor, servicer: object) -> grpc.GenericRpcHandler:
    handlers = {
        method.name: _HANDLER_KINDS[method.client_streaming, method.server_streaming](
            _with_status(getattr(servicer, method.name.lower())),
            message_factory.GetMessageClass(method.input_type).FromString,
            # Not the declared type's serializer: a stream may write an EncodedResponse instead.
            lambda message: message.SerializeToString(),
        )
        for method in service.methods
    }
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


def _with_status(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    async def handler(request: Any, context: grpc.aio.ServicerContext) -> Any:
        try:
            return await method(request, context)
        except MeshError as error:
            await abort(context, error)
        except grpc.aio.BaseError:
            return None  # The caller has left, or the server is stopping.

    return handler


def stop_signal() -> asyncio.Event:
    """Set by the first SIGTERM or SIGINT. A second one ends the process at once."""
    event = asyncio.Event()
    loop = asyncio.get_running_loop()

    def stop() -> None:
        event.set()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop)
    return event


def start_logging(process: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {process}: %(message)s", datefmt="%H:%M:%S")
    for package in ("stagemesh", "stagemesh_services", "stagemesh_coordinator"):
        logging.getLogger(package).setLevel(logging.INFO)
