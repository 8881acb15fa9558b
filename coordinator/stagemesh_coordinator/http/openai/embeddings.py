"""/v1/embeddings: the hidden state of each input's last token, at unit length."""

from __future__ import annotations

import asyncio
import base64
import json
from collections import deque
from typing import Any

import numpy as np
from aiohttp import web

from stagemesh.chunk import Chunk
from stagemesh_coordinator.http.body import read_json
from stagemesh_coordinator.http.openai.prompts import for_each, read_prompts
from stagemesh_coordinator.tasks.bulk import gently
from stagemesh_coordinator.tasks.choices import Choices
from stagemesh_coordinator.tasks.errors import ApiError, in_clients_words, unsupported
from stagemesh_coordinator.tasks.gateway import Caller, Gateway
from stagemesh_coordinator.tasks.options import declarer, stage_params

_NEUTRAL = {"normalize": True, "truncate_prompt_tokens": None}


async def embeddings(gateway: Gateway, request: web.Request) -> web.Response:
    fields = await read_json(request)
    caller = gateway.caller(request, fields, "embd", "embed")
    role = caller.roles.require("embed")
    prompts = await gently(lambda: read_prompts(fields, "input", caller, role), fields.rest)
    as_text = fields.choice("encoding_format", ("float", "base64"), "float") == "base64"
    width = None if declarer(role, "dimensions") else fields.take("dimensions", int, None)
    if declarer(role, "max_tokens"):
        fields.rest["max_tokens"] = 1  # The prompt's states come before the first token.
    params = await gently(lambda: stage_params(fields, role, _NEUTRAL), fields.rest)
    entries, tokens = [""] * len(prompts), [0] * len(prompts)

    async def embed(own: Caller, index: int) -> None:
        last: deque[Any] = deque(maxlen=1)

        async def receive(chunks: list[Chunk]) -> None:
            last.extend(c.data["hidden_states"] for c in chunks if "hidden_states" in c.data)

        summary = await own.run([prompts[index]], role.entry, [role.output], params, receive, False)
        vector = _pooled(last.pop() if last else None, role.output)
        if width not in (None, len(vector)):
            raise unsupported("dimensions", f"this model's embeddings have {len(vector)}")
        entries[index] = await asyncio.to_thread(_entry, index, vector, as_text)
        own.account.keep(len(entries[index]))
        tokens[index] = Choices({}).usage(summary, role)["prompt_tokens"]

    with in_clients_words({}, "input"):
        await for_each(caller, len(prompts), embed)
    usage = {"prompt_tokens": sum(tokens), "total_tokens": sum(tokens)}
    head = json.dumps({"object": "list", "model": caller.roles.pipeline.name, "usage": usage})
    # Millions of floats, written in one call, would hold up every other request.
    body = f'{head[:-1]}, "data": [{", ".join(entries)}]}}'
    return web.json_response(text=body, headers=caller.headers)


def _pooled(states: Any, stage: str) -> Any:
    if isinstance(states, np.ndarray) and states.ndim == 2 and states.size:
        vector = states[-1].astype("<f4")
        if np.isfinite(length := np.linalg.norm(vector)) and length:
            return vector / length
    why = "its output has no data['hidden_states'] of shape [tokens, width], finite and not zero"
    raise ApiError(f"stage '{stage}': {why}", status=500)


def _entry(index: int, vector: Any, as_text: bool) -> str:
    embedding = base64.b64encode(vector.tobytes()).decode() if as_text else vector.tolist()
    return json.dumps({"object": "embedding", "index": index, "embedding": embedding})


ROUTES = [("POST", "/v1/embeddings", embeddings)]
