"""What the references of language models share. It uses none of the engines' code."""

from __future__ import annotations

from typing import Any

from stagemesh import Chunk


def question_ids(
    tokenizer: Any, inputs: list[Chunk], params: dict[str, Any], **template_args: Any
) -> list[int]:
    """transformers' own prompt for the inputs' text."""
    system, text = params["system"], "".join(chunk.text for chunk in inputs)
    if not tokenizer.chat_template:
        return tokenizer.encode(f"{system}\n{text}" if system else text)
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": text})
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **template_args
    )


def greedy_answer(model: Any, tokenizer: Any, inputs: Any, params: dict[str, Any]) -> Chunk:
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
