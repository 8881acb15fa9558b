"""Whose an HTTP request is, and how pressing.

The body's fields are left in place, since a stage may declare a parameter of the same name.
"""

from __future__ import annotations

from aiohttp import hdrs, web

from stagemesh.client.messages import PRIORITY_NAMES
from stagemesh.v1.mesh_pb2 import Priority
from stagemesh_coordinator.mesh.callers import caller_id
from stagemesh_coordinator.tasks.errors import unsupported
from stagemesh_coordinator.tasks.fields import BodyFields

_HEADER = "X-Priority"
# OpenAI's other tiers, such as "auto" and "default", state no wish.
_TIERS = {"flex": "low", "priority": "high"}


def priority_of(request: web.Request, fields: BodyFields) -> Priority:
    name = request.headers.get(_HEADER, "normal").lower()
    if name not in PRIORITY_NAMES:
        raise unsupported(_HEADER, f"got {name!r:.80}; use {', '.join(PRIORITY_NAMES)}")
    return PRIORITY_NAMES[_TIERS.get(_text(fields, "service_tier"), name)]


def client_of(request: web.Request, fields: BodyFields) -> int:
    """Not the connection, since an HTTP client opens one for each request in flight."""
    user = _text(fields, "safety_identifier") or _text(fields, "user")
    return caller_id(request.remote, request.headers.get(hdrs.AUTHORIZATION), user[:256])


def _text(fields: BodyFields, name: str) -> str:
    value = fields.rest.get(name)
    return value if isinstance(value, str) else ""
