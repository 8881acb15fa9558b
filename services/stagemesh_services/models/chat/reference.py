"""The `chat` stage's reference for `stagemesh verify`: transformers' `generate`."""

from __future__ import annotations

import re

import torch

from stagemesh import Chunk
from stagemesh_services.kit import ChatModel
from stagemesh_services.verify import Case, Reference, greedy_answer, question_ids


def _run(case: Case, stage: str) -> dict[str, list[Chunk]]:
    params = case.params[stage]
    if not (case.is_fed_by(stage) and case.is_greedy(stage) and ChatModel.is_plain(params)):
        return {}
    checkpoint = case.checkpoint(stage)
    tokenizer, model = checkpoint.tokenizer, checkpoint.load().to(checkpoint.device)
    prompt = question_ids(tokenizer, case.inputs, params)
    ids = torch.tensor([prompt], device=checkpoint.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    answer = greedy_answer(model, tokenizer, inputs, params)
    if not tokenizer.chat_template:
        # The answer carries on from the prompt, and some tokenizers trim a text's first space.
        said = answer.token_ids[: -1 if answer.finish_reason == "stop" else None]
        before, after = (
            tokenizer.decode(each, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for each in (prompt, prompt + said)
        )
        answer.text = after.removeprefix(before)
    elif "</think>" in tokenizer.get_vocab() or "think>" in str(tokenizer.chat_template):
        is_open = tokenizer.decode(prompt).rstrip().endswith("<think>")
        opening = "" if is_open else r"\s*<think>"
        if found := re.fullmatch(rf"(?s){opening}\n*(.*?)(?:\n*</think>\n*(.*))?", answer.text):
            answer.text, answer.data = found[2] or "", {"reasoning": found[1]} if found[1] else {}
    return {stage: [answer]}


# In 16 bits, two correct implementations round differently, and soon pick different tokens.
REFERENCE = Reference("transformers' generate", _run, args={"dtype": "float32"})
