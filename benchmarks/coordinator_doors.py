"""The clients of the coordinator's benchmark. Each yields a stream's texts, or else its PCM."""

import base64
import json

from stagemesh.v1.mesh_pb2 import GenerateRequest


async def by_grpc(mesh, spoken):
    """A call for each request, as clients in other languages make."""
    outputs = ["speak"] if spoken else []
    call = mesh.stub.Generate(GenerateRequest(inputs=[{"text": "hello"}], outputs=outputs))
    try:
        async for response in call:
            for chunk in response.chunks:
                yield chunk.audio.pcm if spoken else chunk.text
    finally:
        call.cancel()


async def by_python(mesh, spoken):
    """`AsyncClient`, whose requests share one stream."""
    stream = mesh.client.generate("hello", outputs=["speak"] if spoken else [])
    async with stream:
        async for chunk in stream:
            yield chunk.audio.pcm if spoken else chunk.text


async def events(mesh, path, body):
    async with mesh.web.post(path, json=body | {"stream": True}, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: "):
                yield json.loads(line.removeprefix(b"data: "))


async def by_chat(mesh, spoken):
    body = {"messages": [{"role": "user", "content": "hello"}]}
    body |= {"modalities": ["text", "audio"], "audio": {"format": "pcm16"}} if spoken else {}
    async for event in events(mesh, "/v1/chat/completions", body):
        delta = event["choices"][0]["delta"]
        yield base64.b64decode(delta["audio"].get("data", "")) if spoken else delta["content"]


async def by_responses(mesh, spoken):
    async for event in events(mesh, "/v1/responses", {"input": "hello"}):
        assert event["type"] != "error", event
        yield event.get("delta")


async def by_realtime(mesh, spoken):
    content = [{"type": "input_text", "text": "hello"}]
    item = {"type": "message", "role": "user", "content": content}
    async with mesh.web.ws_connect("/v1/realtime") as line:
        await line.send_json({"type": "conversation.item.create", "item": item})
        await line.send_json({"type": "response.create"})
        async for message in line:
            event = message.json()
            assert event["type"] not in ("error", "response.done"), event
            if event["type"] == "response.output_text.delta":
                yield event["delta"]
            elif event["type"] == "response.output_audio.delta":
                yield base64.b64decode(event["delta"])


DOORS = {
    "grpc": by_grpc,
    "python": by_python,
    "chat": by_chat,
    "responses": by_responses,
    "realtime": by_realtime,
}
SILENT_DOORS = {"responses"}
