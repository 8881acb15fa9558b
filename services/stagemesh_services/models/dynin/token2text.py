"""The stage that runs the backbone, for every task."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, ClassVar

import torch
from grpc import StatusCode

from stagemesh import Chunk, MeshError, Param, Request
from stagemesh.chunk import CLIENT
from stagemesh.errors import invalid
from stagemesh.params import resolve
from stagemesh.telemetry.meter import current_meter
from stagemesh_services.engines.device import has_native_bfloat16
from stagemesh_services.kit.text import Detokenizer
from stagemesh_services.kit.turns import Message
from stagemesh_services.models.dynin import files
from stagemesh_services.models.dynin.backbone import Backbone
from stagemesh_services.models.dynin.config import PREFIX
from stagemesh_services.models.dynin.engine import Engine, Finished
from stagemesh_services.models.dynin.inputs import Turn
from stagemesh_services.models.dynin.plan import PARAMS, Plan
from stagemesh_services.models.dynin.planner import Planner, question
from stagemesh_services.models.dynin.prompts import Messages
from stagemesh_services.models.dynin.reference import REFERENCE
from stagemesh_services.models.dynin.samplers import make_sampler
from stagemesh_services.models.dynin.transforms import DECODERS

ARGS = {
    "dtype": files.DTYPE,
    "max_batch_size": Param(int, 8, "The most requests in one forward pass.", minimum=1),
    "image_codec": Param(str, None, "A folder or Hub id."),
}


class Token2Text:
    openai_tasks = ("chat", "speak", "draw")
    params: ClassVar[dict[str, Param]] = PARAMS
    reference = REFERENCE

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        args = resolve(ARGS, args, "argument")
        if not model:
            raise invalid("token2text needs a `model`: a Dynin-Omni checkpoint's folder or Hub id")
        self._planner = planner = Planner(model, device, args)
        if args["dtype"] == "auto":
            args["dtype"] = "bfloat16" if device != "cpu" or has_native_bfloat16() else "float32"
        dtype = getattr(torch, args["dtype"])
        weights = files.read_weights(planner.folder, (PREFIX,), device, dtype)
        self._backbone = Backbone(planner.config, weights)
        self._engine = Engine(self._backbone, args["max_batch_size"])

    async def warmup(self) -> None:
        params = resolve(PARAMS, {"max_tokens": 1})
        plan = await self._planner.plan(Turn(), [{"role": "user", "content": "Hi"}], params, ())
        async for _ in self._sample(plan):
            pass

    def close(self) -> None:
        self._engine.close()

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        history: Messages = []
        unfinished: list[Message] = []
        replies: dict[int, dict[str, str]] = {}
        while True:
            with request.interruptible():
                async for turn in self._planner.turns(request.inputs, unfinished):
                    for number in request.heard.keys() & replies.keys():
                        replies.pop(number)["content"] = request.heard[number]
                    if (messages := question(history, turn)) is None:
                        history = turn.messages or history
                        continue
                    history = messages[:-1]  # now, since planning can be interrupted
                    plan = await self._planner.plan(turn, messages, request.params, request.outputs)
                    _check_wanted(plan, request)
                    current_meter().input_tokens += plan.prompt.tokens
                    # A picture or a recording leaves no trace in the text of a conversation.
                    reply = replies[turn.number] = {"role": "assistant", "content": ""}
                    if plan.makes == "text":
                        history, answer = [*messages, reply], self._text(plan, request)
                    else:
                        answer = self._codes(plan, request, messages[-1]["content"])
                    async with aclosing(answer) as chunks:
                        async for chunk in chunks:
                            reply["content"] += chunk.text
                            yield chunk
                return

    def _sample(self, plan: Plan) -> AsyncGenerator[Finished, None]:
        return self._engine.run(make_sampler(plan, self._planner.vocabulary, self._backbone.device))

    async def _text(self, plan: Plan, request: Request) -> AsyncGenerator[Chunk, None]:
        detokenizer = Detokenizer(self._planner.vocabulary.decode, [])
        async with aclosing(self._sample(plan)) as pieces:
            async for ids, reason in pieces:
                text = "".join(map(detokenizer.push, ids)) + (detokenizer.flush() if reason else "")
                yield Chunk(
                    text=text,
                    token_ids=ids,
                    finish_reason=reason,
                    segment_end=bool(reason),
                    to=sorted(request.targets - set(DECODERS.values())),
                )

    async def _codes(self, plan: Plan, request: Request, text: str) -> AsyncGenerator[Chunk, None]:
        async with aclosing(self._sample(plan)) as stream:
            pieces = [piece async for piece in stream]
        codes = [code for ids, _ in pieces for code in ids]
        if not codes:
            raise MeshError(StatusCode.INTERNAL, "the model said nothing; try another seed")
        # In a chain, the way to a decoder leads through the one before it.
        onward = request.targets & {DECODERS[plan.makes]} or request.targets - {CLIENT}
        reason = "length" if plan.prompt.cut else pieces[-1][1]
        # Of speech that was cut short, nobody knows how much of the text it says.
        spoken = {"text": text} if plan.makes == "audio" and reason != "length" else {}
        yield Chunk(
            token_ids=codes,
            data={"modality": plan.makes, "seed": plan.seed, **spoken},
            finish_reason=reason,
            segment_end=True,
            to=sorted(onward or request.targets),
        )


def _check_wanted(plan: Plan, request: Request) -> None:
    # Another kind of stage may turn the result into any output.
    only_ours = request.targets <= {CLIENT, *DECODERS.values()}
    if only_ours and request.outputs and plan.makes not in request.outputs:
        raise invalid(f"task {plan.task} makes {plan.makes}, which is not a requested output")
