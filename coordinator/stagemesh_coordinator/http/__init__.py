"""The coordinator's HTTP side: the OpenAI API and the console, over the same request path."""

from __future__ import annotations

from functools import partial

from stagemesh.process.server import Server
from stagemesh.wire.security import Security, is_loopback
from stagemesh_coordinator.http import guard, openai
from stagemesh_coordinator.http.console import routes as console
from stagemesh_coordinator.http.openai.realtime import routes as realtime
from stagemesh_coordinator.live.sessions import Sessions
from stagemesh_coordinator.tasks.gateway import Gateway


def add_routes(
    server: Server, address: str, security: Security, gateway: Gateway, sessions: Sessions
) -> None:
    # First, so that it also words the refusals of the server's own check of the token.
    server.app.middlewares.insert(0, guard.middleware(bool(security.token), is_loopback(address)))
    server.app.middlewares.insert(1, realtime.key_from_subprotocol(security.client_tokens()))
    server.app.router.add_get(realtime.PATH, partial(realtime.connect, gateway, sessions))
    for method, path, handler in (
        *openai.ROUTES,
        ("GET", "/console/state", console.state),
        ("POST", "/console/run", console.run),
    ):
        server.app.router.add_route(method, path, partial(handler, gateway))
    for path in console.FILES:
        server.app.router.add_get(path, console.page)
        server.open_paths.add(path)
