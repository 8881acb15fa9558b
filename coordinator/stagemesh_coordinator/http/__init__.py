"""The coordinator's HTTP side: the OpenAI API and the console, over the same request path."""

from __future__ import annotations

from functools import partial

from stagemesh.process.server import Server
from stagemesh.wire.security import Security, is_loopback
from stagemesh_coordinator.http import delivery, guard, openai
from stagemesh_coordinator.http.body import note_expectation
from stagemesh_coordinator.http.console import routes as console
from stagemesh_coordinator.http.openai.realtime import routes as realtime
from stagemesh_coordinator.http.uploads import UPLOADS, Uploads
from stagemesh_coordinator.live.sessions import Sessions
from stagemesh_coordinator.tasks.gateway import Gateway


def add_routes(
    server: Server, address: str, security: Security, gateway: Gateway, sessions: Sessions
) -> None:
    served = gateway.service.served
    server.app[UPLOADS] = uploads = Uploads(served, gateway.service.commons.count("uploads"))
    # Before the server's own check of the token, whose refusals they word and send too.
    server.app.middlewares[:0] = [
        delivery.middleware(max(each.pipeline.limits.stall_timeout for each in served)),
        guard.middleware(bool(security.token), is_loopback(address)),
        realtime.key_from_subprotocol(security.client_tokens()),
    ]
    server.app.router.add_get(realtime.PATH, partial(realtime.connect, gateway, sessions))
    for method, path, handler in (
        *openai.ROUTES,
        ("GET", "/console/state", console.state),
        ("POST", "/console/run", console.run),
    ):
        held = partial(uploads.hold, partial(handler, gateway))
        server.app.router.add_route(method, path, held, expect_handler=note_expectation)
    for path in console.FILES:
        server.app.router.add_get(path, console.page)
        server.open_paths.add(path)
