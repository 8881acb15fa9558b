"""Keeps other sites' pages out, and gives every failure OpenAI's shape."""

from __future__ import annotations

import logging
from typing import Any
from urllib.parse import urlsplit

from aiohttp import web

from stagemesh.wire.channels import join_address
from stagemesh.wire.security import is_loopback
from stagemesh_coordinator.tasks.errors import ApiError

log = logging.getLogger(__name__)

_PREFIXES = ("/v1/", "/console/")


def middleware(has_token: bool, on_loopback: bool) -> Any:
    @web.middleware
    async def guard(request: web.Request, handler: Any) -> web.StreamResponse:
        if not request.path.startswith(_PREFIXES):
            return await handler(request)
        headers: dict[str, str] = {}
        try:
            # Another site's page does not have the token, and a proxy may rewrite Host.
            if not has_token:
                _check_site(request, on_loopback)
            return await handler(request)
        except ApiError as caught:
            error = caught
            _forget_frames(caught)
        except web.HTTPUnauthorized as caught:
            error = ApiError(caught.text or "", status=401, code="invalid_api_key")
            headers["WWW-Authenticate"] = "Bearer"
        except web.HTTPError as caught:
            message = f"{caught.reason.lower()}: {request.method} {request.path}"
            error = ApiError(message, status=caught.status)
        except ConnectionError:
            error = ApiError("the client is gone", status=499)
        except Exception:
            log.exception("%s failed", request.path)
            error = ApiError("the server failed; its log has the cause", status=500)
        return error_response(error, headers)

    return guard


def error_response(error: ApiError, headers: dict[str, str] | None = None) -> web.Response:
    headers = error.headers() | (headers or {})
    return web.json_response(error.body(), status=error.status, headers=headers)


def _forget_frames(error: BaseException | None) -> None:
    """They have the body, and often the error too, so it would wait for the next GC."""
    while error is not None:
        error.__traceback__, error = None, error.__context__


def _check_site(request: web.Request, on_loopback: bool) -> None:
    host = request.headers.get("Host", "").lower()
    # A site can point its own name at 127.0.0.1, and its pages then count as ours.
    if on_loopback and not _is_local(host):
        message = f"without a token this server answers only as localhost, not as {host!r:.80}"
        raise ApiError(message, status=403)
    origin = request.headers.get("Origin")
    if origin is not None and origin.lower().partition("://")[2] != host:
        raise ApiError(f"pages from {origin!r:.80} may not call this server", status=403)


def _is_local(host: str) -> bool:
    try:
        return is_loopback(join_address(urlsplit(f"//{host}").hostname or "", 0))
    except ValueError:
        return False
