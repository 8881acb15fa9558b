"""Spark's reference for `stagemesh verify`: the whole sequence again for every token."""

from __future__ import annotations

import re

import torch

from stagemesh import Chunk
from stagemesh_services.kit import ChatModel
from stagemesh_services.models.spark.torch_model import Spark2_5ForCausalLM
from stagemesh_services.verify import Case, Reference, question_ids


@torch.inference_mode()
def _run(case: Case, stage: str) -> dict[str, list[Chunk]]:
    params, checkpoint = case.params[stage], case.checkpoint(stage)
    config, device = checkpoint.generation_config, checkpoint.device
    penalty = params["repetition_penalty"] or config.repetition_penalty or 1
    if not (case.is_fed_by(stage) and case.is_greedy(stage) and penalty == 1):
        return {}
    if not ChatModel.is_plain(params, "tools", "enable_thinking"):
        return {}
    tokenizer, model = checkpoint.tokenizer, checkpoint.load(Spark2_5ForCausalLM).to(device)
    eos = tokenizer.eos_token_id if config.eos_token_id is None else config.eos_token_id
    stops = [] if params["ignore_eos"] else eos if isinstance(eos, list) else [eos]
    tools, thinking = params["tools"], params["enable_thinking"]
    prompt = question_ids(
        tokenizer, case.inputs, params, tools=tools or None, enable_thinking=thinking
    )

    ids: list[int] = []
    stopped = False
    while not stopped and len(ids) < params["max_tokens"]:
        logits = model(torch.tensor([prompt + ids], device=device), logits_to_keep=1).logits
        ids.append(int(logits[0, -1].argmax()))
        stopped = ids[-1] in stops

    text = tokenizer.decode(ids[:-1] if stopped else ids, clean_up_tokenization_spaces=False)
    reasoning, calls = "", 0
    if thinking and tokenizer.chat_template:
        reasoning, _, text = text.partition("</think>")
    # The token ids cover the calls, whose own ids are random.
    for tool in tools:
        name = re.escape(tool["function"]["name"])
        text, count = re.subn(rf"(?s)<tool_call>{name}\s*(<arg_key>.*?)?</tool_call>", "", text)
        calls += count
    reason = "length" if not stopped else "tool_calls" if calls else "stop"
    data = {"reasoning": reasoning} if reasoning else {}
    return {stage: [Chunk(text, ids, data=data, finish_reason=reason)]}


REFERENCE = Reference(
    "stagemesh's own Spark model, with no cache or batching",
    _run,
    independent=False,
    args={"dtype": "float32"},
)
