"""Stages that tell how their parameters arrived."""

import json

from grpc import StatusCode

from stagemesh import Chunk, MeshError, Param


async def keys(request):
    """As JSON, which keeps the order that the stage saw."""
    seen = {"params": request.params.get("x")}
    async for chunk in request.inputs:
        seen |= {"data": chunk.data.get("x"), "kept": chunk.data.get("kept")}
        if chunk.messages:
            seen["extra"] = chunk.messages[0].get("x")
    yield Chunk(data={name: json.dumps(value) for name, value in seen.items()})


async def picky(request):
    if code := request.params["refuse"]:
        raise MeshError(StatusCode[code], "as asked", param="text")
    yield Chunk(text=repr(request.params["count"]))


picky.params = {"refuse": Param(str, ""), "count": Param(int, 0)}
picky.openai_tasks = ("chat",)

_KINDS = {"whole": Param(int, 0), "real": Param(float, 0.0), "flag": Param(bool, True)}
_KINDS["label"] = Param(str, "")


class Plugin:
    args = _KINDS
    params = {"strength": Param(float, 0.0)}  # noqa: RUF012


class Model:
    """Tells its args, its plugin's, and its params."""

    args = _KINDS | {
        "plugin": Param(dict, None),
        "engine": Param(str, "auto", choices=("auto", "vllm")),
    }
    params = _KINDS

    def __init__(self, model, device, args):
        plugin = args.pop("plugin")
        self.told = {"args": args, "plugin": plugin and plugin.args}

    async def __call__(self, request):
        async for chunk in request.inputs:
            yield Chunk(data={**chunk.data, **self.told, "params": request.params})


class Receiver:
    args = _KINDS

    def __init__(self, model, device, args):
        self.given = args

    async def __call__(self, request):
        async for chunk in request.inputs:
            yield Chunk(data={**chunk.data, "receive": self.given})


async def send(request):
    async for chunk in request.inputs:
        yield Chunk(data={**chunk.data, "send": request.params})


send.params = _KINDS


class Bare(Model):
    params = {}  # noqa: RUF012
