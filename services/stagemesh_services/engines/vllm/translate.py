"""Our prompts and settings as vLLM's, and its logprobs and errors as ours."""

from __future__ import annotations

from typing import Any

import torch
from grpc import StatusCode
from vllm import SamplingParams
from vllm.exceptions import VLLMClientError
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.exceptions import EngineDeadError

from stagemesh.errors import MeshError, invalid, stopped_error
from stagemesh_services.engines.interface import EMBEDDED, Logprobs, Sampling


def whole_prompt(config: Any, prompt: list[int], embeds: torch.Tensor | None) -> dict[str, Any]:
    if embeds is None:
        return {"type": "token", "prompt_token_ids": list(prompt)}
    if not config.enable_prompt_embeds:
        raise invalid("this stage takes no embeds, since enable_prompt_embeds is false", "embeds")
    is_id = torch.tensor(prompt) != EMBEDDED
    rows = torch.zeros(len(prompt), embeds.shape[1], dtype=config.dtype)
    rows[~is_id] = embeds.to(rows)
    # Ids for the rows too, or it would penalise whatever an earlier request left in its buffer.
    # It penalises these too: so one that the prompt has anyway, or the last, seldom a word.
    filler = max(prompt) if is_id.any() else config.get_vocab_size() - 1
    filled = [filler if each == EMBEDDED else each for each in prompt]
    ids = {"prompt_token_ids": filled, "is_token_ids": is_id.tolist()}
    return {"type": "embeds", "prompt_embeds": rows, **ids}


def sampling_params(sampling: Sampling, room: int, tokenizer_folder: str) -> Any:
    for_scheduler = {"grammar": sampling.grammar, "tokenizer": tokenizer_folder}
    return SamplingParams(
        max_tokens=min(sampling.max_tokens, room),
        temperature=sampling.temperature if sampling.top_p else 0.0,
        top_p=sampling.top_p or 1.0,
        top_k=min(sampling.top_k, 2**31 - 1),
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        logit_bias=dict(sampling.logit_bias) or None,
        logprobs=sampling.logprobs,
        extra_args=for_scheduler if sampling.grammar else None,
        seed=None if sampling.seed is None else sampling.seed % 2**63,
        stop_token_ids=list(sampling.stop_ids),
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )


def read_logprobs(token: int, given: dict[int, Any], count: int) -> Logprobs:
    """`given` has the token's own, whether or not it is among the likeliest."""
    pairs = [(each, entry.logprob) for each, entry in given.items()]
    return Logprobs.of(given[token].logprob, pairs, count)


def as_mesh_error(error: Exception) -> MeshError:
    if isinstance(error, MeshError):
        return error
    if isinstance(error, EngineDeadError):
        return stopped_error()
    if isinstance(error, VLLMClientError | ValueError):
        return invalid(f"vLLM refused the request: {error}", getattr(error, "parameter", "") or "")
    cause = error.__cause__ or error
    return MeshError(StatusCode.INTERNAL, f"{type(cause).__name__}: {cause}")
