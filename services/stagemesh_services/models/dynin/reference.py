"""What `stagemesh verify` compares the three stages with."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

import torch

from stagemesh import Chunk
from stagemesh_services.models.dynin import files
from stagemesh_services.models.dynin.config import PREFIX
from stagemesh_services.models.dynin.plan import Plan
from stagemesh_services.models.dynin.planner import Planner, question
from stagemesh_services.models.dynin.transforms import DECODERS
from stagemesh_services.verify import Case, Reference

_BACKBONE = "token2text"


def _run(case: Case, _: str) -> dict[str, list[Chunk]]:
    # Late: the stages import this module, and need no Llama.
    from stagemesh_services.models.dynin.decoders import Token2Audio, Token2Image
    from stagemesh_services.models.dynin.plain import PlainSampler, llama

    ours = _BACKBONE in case.sources and case.sources.keys() <= {_BACKBONE, *DECODERS.values()}
    if not (ours and case.is_fed_by(_BACKBONE)) or any(c.segment_end for c in case.inputs):
        return {}
    args, device = case.pipeline.stages[_BACKBONE].args, case.devices[_BACKBONE]
    planner = Planner(case.model(_BACKBONE), device, {"image_codec": None, **args})
    if (plan := asyncio.run(_plan(planner, case))) is None:
        return {}
    dtype = getattr(torch, args["dtype"].replace("auto", "float32"))
    forward = llama(planner.config, files.read_weights(planner.folder, (PREFIX,), device, dtype))
    ids, reason = PlainSampler(forward, plan, planner.vocabulary, device).run()
    stage, chunk = _BACKBONE, Chunk(text=planner.vocabulary.decode(ids), token_ids=ids)
    if plan.makes != "text":
        stage, kind = DECODERS[plan.makes], Token2Image if plan.makes == "image" else Token2Audio
        decoder = kind(case.model(stage), case.devices[stage], case.pipeline.stages[stage].args)
        chunk = decoder.decode(Chunk(token_ids=ids, data={"seed": plan.seed}), case.params[stage])
    chunk.finish_reason = "length" if plan.prompt.cut else reason
    return {name: [chunk] if name == stage else [] for name in case.outputs}


async def _plan(planner: Planner, case: Case) -> Plan | None:
    async def inputs() -> AsyncIterator[Chunk]:
        for chunk in case.inputs:
            yield chunk

    (turn,) = [turn async for turn in planner.turns(inputs(), [])]
    if (messages := question([], turn)) is None:
        return None
    outputs = {case.pipeline.stages[name].output or "" for name in case.outputs}
    return await planner.plan(turn, messages, case.params[_BACKBONE], outputs)


REFERENCE = Reference(
    "transformers' Llama and plain sampling loops, around the stages' own prompts and codecs",
    _run,
    args={"dtype": "float32"},  # In 16 bits, rounding alone soon changes a choice.
)
