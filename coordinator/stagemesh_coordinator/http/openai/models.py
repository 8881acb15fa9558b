"""/v1/models: each pipeline is a model."""

from __future__ import annotations

from typing import Any

from aiohttp import web

from stagemesh_coordinator.mesh.choosing import listed, named
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.gateway import Gateway


async def listing(gateway: Gateway, request: web.Request) -> web.Response:
    models = [_model(gateway, each.name) for each in gateway.service.served]
    return web.json_response({"object": "list", "data": models})


async def one(gateway: Gateway, request: web.Request) -> web.Response:
    name, served = request.match_info["name"], gateway.service.served
    if not (matches := named(served, name)):
        message = f"the model {name!r:.80} does not exist; this server has {listed(served)}"
        raise ApiError(message, "model", 404, "model_not_found")
    return web.json_response(_model(gateway, matches[0].name if len(matches) == 1 else name))


def _model(gateway: Gateway, name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": gateway.started, "owned_by": "stagemesh"}


ROUTES = [("GET", "/v1/models", listing), ("GET", "/v1/models/{name:.+}", one)]
