"""/v1/completions: a prompt is continued as it is, with no chat template."""

from __future__ import annotations

import time
from collections import Counter
from itertools import accumulate

from aiohttp import web

from stagemesh.chunk import Chunk
from stagemesh_coordinator.http.body import read_json
from stagemesh_coordinator.http.openai.prompts import for_each, read_prompts
from stagemesh_coordinator.http.stream import EVENTS, Stream, whole
from stagemesh_coordinator.http.templates import HOLE, quoted
from stagemesh_coordinator.tasks.bulk import gently
from stagemesh_coordinator.tasks.choices import Choices, Json
from stagemesh_coordinator.tasks.errors import ApiError, in_clients_words, unsupported
from stagemesh_coordinator.tasks.gateway import Caller, Gateway
from stagemesh_coordinator.tasks.generation import generation_params
from stagemesh_coordinator.tasks.options import declarer

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


async def completions(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    fields = await read_json(request)
    caller = gateway.caller(request, fields, "cmpl", "complete")
    role = caller.roles.require("complete")
    prompts = await gently(lambda: read_prompts(fields, "prompt", caller, role), fields.rest)
    streamed = fields.take("stream", bool, False)
    wants_usage = fields.child("stream_options", {}).take("include_usage", bool, False)
    if fields.take("tools", list, []):
        raise unsupported("tools", "a completion has no calls; use /v1/chat/completions")
    if (top := fields.take("logprobs", (bool, int), False)) is not False:
        fields.rest |= {"logprobs": True, "top_logprobs": int(top)}
    echo = fields.take("echo", bool, False)
    if echo and (top is not False or not all(each.text for each in prompts)):
        raise unsupported("echo", "it works only on text, and without logprobs")
    if (count := fields.take("n", int, 1)) < 1:
        raise ApiError(f"'n' must be at least 1, got {count}", "n")
    fields.rest["n"] = count
    if declarer(role, "max_tokens"):
        fields.rest.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
    names = {"top_logprobs": "logprobs"}
    with in_clients_words(names, "prompt"):
        neutral = {"suffix": "", "best_of": count}
        params = await gently(lambda: generation_params(fields, role, names, neutral), fields.rest)
    head = {"id": caller.id, "created": int(time.time()), "model": caller.roles.pipeline.name}
    head["object"] = "text_completion"
    made: list[Json] = []
    usage: Counter[str] = Counter()

    async def complete(own: Caller, number: int) -> None:
        choices, prompt = Choices(params, keeps_text=not streamed), prompts[number]
        # By choice, where its next token stands in the prompt and its text.
        offsets: dict[int, int] = {}
        token = ""

        def part(index: int, text: str, entries: list[Json], reason: str | None = None) -> Json:
            echoed = prompt.text if echo and index not in offsets else ""
            start = offsets.get(index, len(prompt.text))
            offsets[index] = start + sum(len(each["token"]) for each in entries)
            return {
                "index": number * count + index,
                "text": echoed + text,
                "logprobs": _logprobs(entries, start) if choices.have_logprobs else None,
                "finish_reason": reason,
            }

        async def send(parts: list[Json]) -> None:
            await stream.send(*(head | {"choices": [each]} for each in parts))

        async def receive(chunks: list[Chunk]) -> None:
            pieces = [each for each in map(choices.add, chunks) if each.text or each.logprobs]
            if streamed:
                await send([part(each.index, each.text, each.logprobs) for each in pieces])

        def take_text(text: str) -> bool:
            nonlocal token
            if streamed:
                if not (stream.has_room and 0 in offsets) or choices.have_logprobs:
                    return False
                token = token or stream.template(head | {"choices": [part(0, HOLE, [])]})
                stream.send_at_once(token % quoted(text))
            choices.add_text(text)
            return True

        holds = choices.have_logprobs or not streamed
        summary = await own.run(
            [prompt], role.entry, [role.output], params, receive, holds, take_text
        )
        usage.update(choices.usage(summary, role))
        if streamed:
            await send([part(at, "", [], each.reason) for at, each in choices.items()])
        else:
            own.account.keep(len(prompt.text) * len(choices.items()) if echo else 0)
            made.extend(part(at, c.text, c.logprobs, c.reason) for at, c in choices.items())

    async with Stream(request, EVENTS, caller.headers) as stream:
        with in_clients_words(names, "prompt"):
            await for_each(caller, len(prompts), complete)
        if not streamed:
            body = {"choices": sorted(made, key=lambda each: each["index"]), "usage": usage}
            return await whole(head | body, caller.headers)
        if wants_usage:
            await stream.send(head | {"choices": [], "usage": usage})
        await stream.write(b"data: [DONE]\n\n")
    return stream.response


def _logprobs(entries: list[Json], start: int) -> Json:
    tokens = [each["token"] for each in entries]
    return {
        "tokens": tokens,
        "token_logprobs": [each["logprob"] for each in entries],
        # The likeliest, and always the chosen one.
        "top_logprobs": [
            {one["token"]: one["logprob"] for one in (*each["top_logprobs"], each)}
            for each in entries
        ],
        "text_offset": list(accumulate(map(len, tokens), initial=start))[:-1],
    }


ROUTES = [("POST", "/v1/completions", completions)]
