"""What `stagemesh verify` compares the three stages with."""

from __future__ import annotations

from collections.abc import AsyncIterator

from stagemesh import Chunk, Request
from stagemesh_services.kit import TextRules, run_stage
from stagemesh_services.models.dynin.config import PREFIX
from stagemesh_services.models.dynin.plan import Plan, defaults
from stagemesh_services.models.dynin.planner import Planner
from stagemesh_services.verify import Case, Reference


def _run(case: Case, _: str) -> dict[str, list[Chunk]]:
    # Late: the stages import this module, and need no Llama.
    from stagemesh_services.models.dynin.plain import PlainSampler, llama

    kinds = {name: case.code(name) for name in case.sources}
    if any(vars(kind).get("reference") is not REFERENCE for kind in kinds.values()):
        return {}
    first = next(iter(kinds))
    is_usual = [name for name in kinds if kinds[name].modality == "text"] == [first]
    if not (is_usual and case.is_fed_by(first)) or any(c.segment_end for c in case.inputs):
        return {}
    if TextRules.asked(case.params[first]):  # The plain loops know none of them.
        return {}
    checkpoint = case.checkpoint(first)
    planner = Planner(checkpoint, defaults(kinds[first].args) | case.pipeline.stages[first].args)
    if (plan := _plan(planner, case, first)) is None:
        return {}
    forward = llama(planner.config, checkpoint.tensors(PREFIX))
    ids, reason = PlainSampler(forward, plan, planner.vocabulary, checkpoint.device).run()
    reason = "length" if plan.prompt.cut else reason
    made: dict[str, list[Chunk]] = {name: [] for name in case.outputs}
    for name in (name for name in made if kinds[name].modality == plan.makes):
        if name != first:
            args = defaults(kinds[name].args) | case.pipeline.stages[name].args
            decoder = kinds[name](case.model(name), case.devices[name], args)
            payload = Chunk(token_ids=ids, data=plan.data(reason))
            chunk = decoder.decode(payload, case.params[name])
        else:
            chunk = Chunk(text=planner.vocabulary.decode(ids), token_ids=ids)
        chunk.finish_reason = reason
        made[name].append(chunk)
    return made


def _plan(planner: Planner, case: Case, stage: str) -> Plan | None:
    outputs, plans = {case.pipeline.stages[name].output or "" for name in case.outputs}, []

    async def planning(request: Request) -> AsyncIterator[Chunk]:
        async for turn in planner.conversation(request):
            plans.append(await planner.plan(request, turn, case.params[stage], outputs))
            yield Chunk()

    run_stage(planning, case.inputs)
    return plans[0] if plans else None


REFERENCE = Reference(
    "transformers' Llama and plain sampling loops, around the stages' own prompts and codecs",
    _run,
    args={"dtype": "float32"},  # In 16 bits, rounding alone soon changes a choice.
)
