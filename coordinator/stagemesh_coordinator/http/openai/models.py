"""/v1/models: the pipeline is the one model."""

from __future__ import annotations

from typing import Any

from aiohttp import web

from stagemesh_coordinator.http.gateway import Gateway


async def listing(gateway: Gateway, request: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [_model(gateway)]})


async def one(gateway: Gateway, request: web.Request) -> web.Response:
    gateway.check_model(request.match_info["name"])
    return web.json_response(_model(gateway))


def _model(gateway: Gateway) -> dict[str, Any]:
    name = gateway.roles.pipeline.name
    return {"id": name, "object": "model", "created": gateway.started, "owned_by": "stagemesh"}


ROUTES = [("GET", "/v1/models", listing), ("GET", "/v1/models/{name:.+}", one)]
