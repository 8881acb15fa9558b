"""The stage that runs the backbone, for every task."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any, ClassVar

import torch
from grpc import StatusCode

from stagemesh import Chunk, MeshError, Param, Request, Stepper, invalid
from stagemesh_services.kit import Checkpoint, MediaCache, TextRules
from stagemesh_services.models.dynin.backbone import Backbone
from stagemesh_services.models.dynin.config import PREFIX
from stagemesh_services.models.dynin.files import codec_args
from stagemesh_services.models.dynin.plan import PARAMS, Plan, defaults, make_plan
from stagemesh_services.models.dynin.planner import Planner
from stagemesh_services.models.dynin.reference import REFERENCE
from stagemesh_services.models.dynin.samplers import Sampler, make_sampler
from stagemesh_services.models.dynin.transforms import ANSWER, check_wanted


class Token2Text:
    modality = "text"
    openai_tasks = ("chat", "speak", "draw")
    message_parts = ("image",)
    internal = (f"data.{ANSWER}",)
    reference = REFERENCE
    params: ClassVar[dict[str, Param]] = PARAMS | TextRules.params
    args: ClassVar[dict[str, Param]] = {
        **{name: Checkpoint.args[name] for name in ("revision", "dtype")},
        **codec_args("image_codec"),
        **MediaCache.args,
        "max_batch_size": Param(int, 8, "The most requests in one forward pass.", minimum=1),
    }

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        checkpoint = Checkpoint(model, device, args)
        self._planner = Planner(checkpoint, args)
        self._vocabulary = self._planner.vocabulary
        self._rules = TextRules(self._vocabulary.tokenizer, self._vocabulary.text_ends)
        self._backbone = backbone = Backbone(self._planner.config, checkpoint.tensors(PREFIX))
        self._stepper = Stepper(*step_functions(backbone), args["max_batch_size"], name="diffusion")

    async def warmup(self) -> None:
        params, hello = defaults(PARAMS) | {"max_tokens": 1}, {"role": "user", "content": "Hi"}
        async for _ in self._sample(make_plan(self._vocabulary, "t2t", params, [hello])):
            pass

    def close(self) -> None:
        self._stepper.close()

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        async for turn in self._planner.conversation(request):
            plan = await self._planner.plan(request, turn, request.params, request.outputs)
            check_wanted(request, plan.makes)
            if plan.makes != "text":
                for name in TextRules.asked(request.params):
                    cause = (
                        f"parameter '{name}' is for text, and task {plan.task} makes {plan.makes}"
                    )
                    raise invalid(cause, name)
                yield await self._codes(plan, request)
                continue
            answer = self._rules.answers(request.params, partial(self._write, plan, request))
            async with aclosing(answer):
                async for chunk in answer:
                    chunk.data[ANSWER] = "text"
                    yield turn.said(chunk)

    def _write(self, plan: Plan, request: Request, rules: Any) -> AsyncGenerator[Chunk, None]:
        own = plan.for_answer(rules)
        for name in ("block_length", "steps") if rules.is_ordered else ():
            if request.params[name] not in (None, needed := getattr(own, name)):
                cause = "a structured answer is written one token a step, from left to right"
                raise invalid(f"{cause}, so '{name}' must be {needed} or left out", name)
        return self._sample(own)

    async def _sample(self, plan: Plan) -> AsyncGenerator[Chunk, None]:
        sampler = make_sampler(plan, self._vocabulary, self._backbone.device)
        try:
            async with aclosing(self._stepper(sampler, plan.prompt.tokens)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise MeshError(StatusCode.RESOURCE_EXHAUSTED, f"out of memory: {error}") from None

    async def _codes(self, plan: Plan, request: Request) -> Chunk:
        chunks = [chunk async for chunk in self._sample(plan)]
        if not (codes := [code for chunk in chunks for code in chunk.token_ids]):
            raise MeshError(StatusCode.INTERNAL, "the model said nothing; try another seed")
        reason = "length" if plan.prompt.cut else chunks[-1].finish_reason
        data, to = plan.data(reason), sorted(request.targets - {"client"}) or None
        return Chunk(token_ids=codes, data=data, finish_reason=reason, segment_end=True, to=to)


def step_functions(backbone: Backbone) -> tuple[Any, Any]:
    """A Stepper's `forward` and `advance`, for samplers."""

    def forward(samplers: list[Sampler]) -> list[list[Any]]:
        rows = [sampler.rows() for sampler in samplers]
        hidden = iter(backbone.hidden([row for each in rows for row in each]))
        return [[(row, next(hidden)) for row in each] for each in rows]

    @torch.inference_mode()
    def advance(sampler: Sampler, states: list[Any]) -> tuple[Chunk | None, bool]:
        ids = sampler.advance([backbone.logits(*each) for each in states])
        done = bool(sampler.finish_reason)
        chunk = Chunk(
            "", ids, data=dict(sampler.data), finish_reason=sampler.finish_reason, segment_end=done
        )
        return chunk if ids or done else None, done

    return forward, advance
