"""What the references of language models share, and the `chat` stage's own.

Nothing here uses the engines' code, or a fault in it would go unseen.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from stagemesh import Chunk
from stagemesh_services.verify import Case, Reference

# In 16 bits, two correct implementations round differently, and soon pick different tokens.
FLOAT32 = {"dtype": "float32"}


def is_plain_greedy(case: Case, stage: str) -> bool:
    params = case.params[stage]
    changed = params["stop"] or case.pipeline.stages[stage].plugin
    return params["temperature"] == 0 and not changed


def dtype_of(case: Case, stage: str) -> torch.dtype:
    name = case.pipeline.stages[stage].args.get("dtype", "auto")
    return torch.float32 if name == "auto" else getattr(torch, name)


def prompt_ids(tokenizer: Any, case: Case, stage: str, **template_args: Any) -> list[int]:
    system, text = case.params[stage]["system"], "".join(chunk.text for chunk in case.inputs)
    if not tokenizer.chat_template:
        return tokenizer.encode(f"{system}\n{text}" if system else text)
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": text})
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **template_args
    )


def generate(model: Any, tokenizer: Any, inputs: Any, params: dict[str, Any]) -> Chunk:
    """The greedy answer of `model.generate`, as one chunk."""
    config = model.generation_config
    eos = tokenizer.eos_token_id if config.eos_token_id is None else config.eos_token_id
    config.eos_token_id = None if params["ignore_eos"] else eos
    config.repetition_penalty = params["repetition_penalty"] or config.repetition_penalty
    output = model.generate(
        **inputs, do_sample=False, num_beams=1, max_new_tokens=params["max_tokens"]
    )
    ids = output[0, inputs["input_ids"].shape[1] :].tolist()
    stopped = not params["ignore_eos"] and ids[-1] in (eos if isinstance(eos, list) else [eos])
    text = tokenizer.decode(
        ids[:-1] if stopped else ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    return Chunk(text=text, token_ids=ids, finish_reason="stop" if stopped else "length")


def _chat(case: Case, stage: str) -> dict[str, list[Chunk]]:
    if not (case.is_fed_by(stage) and is_plain_greedy(case, stage)):
        return {}
    checkpoint, device = case.model(stage), case.devices[stage]
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False)
    model = AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=dtype_of(case, stage), trust_remote_code=False, use_safetensors=True
    )
    ids = torch.tensor([prompt_ids(tokenizer, case, stage)], device=device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    answer = generate(model.to(device), tokenizer, inputs, case.params[stage])
    if not tokenizer.chat_template:
        # The answer carries on from the prompt, and some tokenizers trim a text's first space.
        said = answer.token_ids[: -1 if answer.finish_reason == "stop" else None]
        before, after = (
            tokenizer.decode(each, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for each in (ids[0].tolist(), ids[0].tolist() + said)
        )
        answer.text = after.removeprefix(before)
    return {stage: [answer]}


CHAT = Reference("transformers' generate", _chat, args=FLOAT32)
