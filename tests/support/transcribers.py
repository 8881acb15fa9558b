"""Users' own stages that transcribe."""

import json

from stagemesh import Chunk, Param


async def plain(request):
    async for chunk in request.inputs:
        yield Chunk(text=chunk.audio.file.decode())


async def timed(request):
    """The "recording" is its segments as JSON. With none, the text is the parameters."""
    async for chunk in request.inputs:
        segments = json.loads(chunk.audio.file)
        text = "".join(each["text"] for each in segments) or json.dumps(request.params)
        yield Chunk(text=text, data={"segments": segments})


plain.openai_tasks = timed.openai_tasks = ("transcribe",)
timed.params = {
    "timestamp_granularities": Param(list, []),
    "task": Param(str, "transcribe"),
    "prompt": Param(str, ""),
    "keywords": Param(list, []),
}
