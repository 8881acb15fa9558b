"""The console's page, and the two endpoints that only it uses."""

from __future__ import annotations

import base64
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from aiohttp import web
from google.protobuf.json_format import MessageToDict

from stagemesh.chunk import CONTENT_FIELDS, INPUT, Chunk
from stagemesh.media import Audio
from stagemesh.v1.mesh_pb2 import DescribeRequest
from stagemesh_coordinator.http.body import read_json
from stagemesh_coordinator.http.messages import read_messages
from stagemesh_coordinator.http.stream import EVENTS, Stream
from stagemesh_coordinator.live.mesh_stages import DETECTOR
from stagemesh_coordinator.mesh.choosing import named
from stagemesh_coordinator.tasks.bulk import gently
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.exchange import Exchange, as_inputs
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.gateway import Gateway
from stagemesh_coordinator.tasks.options import Params
from stagemesh_coordinator.tasks.progress import steps_of
from stagemesh_coordinator.tasks.roles import Roles
from stagemesh_coordinator.tasks.sound import mono

_FOLDER = Path(__file__).with_name("page")
FILES = {f"/console/{path.name}": path for path in _FOLDER.iterdir()} | {
    "/": _FOLDER / "index.html"
}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; media-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def page(request: web.Request) -> web.Response:
    path = FILES[request.path]
    text = path.read_text("utf-8")
    return web.Response(text=text, content_type=_TYPES[path.suffix], headers=_HEADERS)


async def state(gateway: Gateway, request: web.Request) -> web.Response:
    # A page that was open before a restart may ask for a pipeline that is gone.
    every = gateway.service.served
    served = (named(every, request.query.get("model", "")) or every)[0]
    roles = Roles(served.membership)
    described = _json(await gateway.service.describe(DescribeRequest(model=served.name)))
    totals = await gateway.service.totals(served.name)
    for stage in described["stages"]:
        spec = roles.pipeline.stages[stage["name"]]
        stage |= {"runs": spec.model or spec.uses, **totals[spec.name]}
        stage["standalone"] = spec.standalone
        del stage["params"]
    takes = {f for edge in roles.pipeline.edges_from(INPUT) for f in edge.only or CONTENT_FIELDS}
    tasks = [task for task in ("chat", "speak", "draw") if roles.find(task)]
    call = _call(roles, served.membership.declared) if "chat" in tasks and "audio" in takes else {}
    offers = {"takes": sorted(takes), "tasks": tasks or ["run"], "call": call}
    return web.json_response(described | offers)


def _call(roles: Roles, declared: Collection[str]) -> dict[str, Any]:
    """The stages that would hear, answer and speak in a call, or how to get one."""
    if any(name not in declared for name in roles.pipeline.stages):
        return {}  # A stage has yet to load, which the graph shows.
    standalone = (name for name, each in roles.pipeline.stages.items() if each.standalone)
    if not any(roles.does(name, "detect") for name in standalone):
        return {"advice": f"To take calls, add this stage to the pipeline: {DETECTOR}"}
    exchange = _exchange(roles)
    hearing = roles.find("transcribe") or exchange.role
    stages = {"heard": hearing.output, "answer": exchange.answerer, "speech": exchange.speaker}
    return {"stages": stages}


async def run(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    """Streams every chunk with the time at which it came, and then the summaries."""
    fields = await read_json(request)
    caller = gateway.caller(request, fields, "console")
    roles = caller.roles
    task = fields.choice("task", ("chat", "speak", "draw", "run"))
    messages = await gently(lambda: read_messages(fields, gateway.memory), fields.rest)
    params = await gently(lambda: _params(fields.child("params", {})), fields.rest)
    exchange = _exchange(roles) if task == "chat" else None
    parts = {exchange.answerer: "answer"} if exchange else {}
    if exchange and exchange.hearing:
        parts[exchange.hearing.output] = "heard"
    began = time.monotonic()

    async def receive(chunks: list[Chunk]) -> None:
        at = time.monotonic() - began
        await stream.send(*(_shown(c) | {"at": at, "part": parts.get(c.source)} for c in chunks))

    async with Stream(request, EVENTS, caller.headers) as stream:
        if exchange:
            summaries = await exchange.run(caller, messages, params, receive, False, True)
        else:
            role = None if task == "run" else roles.require(task)
            entry, outputs = (role.entry, [role.output]) if role else ("", [])
            inputs = await gently(lambda: as_inputs(messages), messages)
            summaries = [await caller.run(inputs, entry, outputs, params, receive, False)]
        await stream.send(
            {"summaries": list(map(_json, summaries)), "at": time.monotonic() - began}
        )
    return stream.response


def _params(by_stage: BodyFields) -> Params:
    return {stage: by_stage.take(stage, dict) for stage in list(by_stage.rest)}


def _exchange(roles: Roles) -> Exchange:
    try:
        return Exchange(roles, spoken=True)
    except ApiError:
        return Exchange(roles, spoken=False)


def _shown(chunk: Chunk) -> dict[str, Any]:
    shown: dict[str, Any] = {"source": chunk.source, "text": chunk.text}
    if chunk.audio:
        pcm = Audio.from_samples(mono(chunk.audio), chunk.audio.sample_rate).pcm
        shown["audio"] = {"pcm": base64.b64encode(pcm).decode(), "rate": chunk.audio.sample_rate}
    for name, file, usual in (("image", chunk.image, "png"), ("video", chunk.video, "mp4")):
        if file:
            kind = file.mime_type or f"{name}/{usual}"
            shown[name] = f"data:{kind};base64,{base64.b64encode(file.data).decode()}"
    if isinstance(chunk.data.get("reasoning"), str):
        shown["reasoning"] = chunk.data.pop("reasoning")
    if steps := steps_of(chunk):
        shown["progress"] = "step {} of {}".format(*steps)
        del chunk.data["progress"]
        if isinstance(chunk.data.get("preview"), bytes):
            png = base64.b64encode(chunk.data.pop("preview")).decode()
            shown["preview"] = f"data:image/png;base64,{png}"
    if chunk.finish_reason == "length":
        shown["cut"] = True
    if chunk.data:
        shown["data"] = f"{chunk.data!r:.2000}"
    return shown


def _json(message: Any) -> dict[str, Any]:
    return MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
