"""The parameters that choose an answer's tokens, and what an engine makes of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stagemesh import Param, invalid
from stagemesh_services.engines.interface import BANNED, Logprobs, Sampling

_MOST_BIASES = 1000
_LARGEST_BIAS = 100

CODE_PARAMS = {
    "max_tokens": Param(int, 1024, "The most tokens in one answer.", minimum=1),
    "temperature": Param(
        float, None, "0 is greedy. Default: the checkpoint's.", minimum=0, maximum=100
    ),
    "top_p": Param(
        float, None, "1 keeps every token. Default: the checkpoint's.", minimum=0, maximum=1
    ),
    "top_k": Param(int, None, "0 keeps every token. Default: the checkpoint's.", minimum=0),
    "repetition_penalty": Param(
        float, None, "1 is none. Default: the checkpoint's.", minimum=0.01, maximum=100
    ),
    "seed": Param(int, None, "Makes sampling repeatable."),
    "ignore_eos": Param(bool, False, "Carries on past the end-of-sequence token."),
}
TEXT_PARAMS = {
    "presence_penalty": Param(
        float, 0.0, "Taken from the logit of each token that the answer has.", minimum=-2, maximum=2
    ),
    "frequency_penalty": Param(
        float, 0.0, "The same, for each time that the answer has it.", minimum=-2, maximum=2
    ),
    "logit_bias": Param(dict, {}, "By token id, what to add to its logit: -100 (a ban) to 100."),
    "logprobs": Param(bool, False, "Gives each token's log probability."),
    "top_logprobs": Param(
        int, 0, "With logprobs, also gives this many likeliest tokens.", minimum=0, maximum=20
    ),
}


def checkpoint_defaults(config: Any) -> dict[str, Any]:
    temperature = 1.0 if config.temperature is None else config.temperature
    return {
        "max_tokens": CODE_PARAMS["max_tokens"].default,
        "temperature": temperature if config.do_sample else 0.0,
        "top_p": config.top_p or 1.0,
        "top_k": max(config.top_k or 0, 0),
        "repetition_penalty": config.repetition_penalty or 1.0,
        "seed": None,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
    }


def read_sampling(
    params: Mapping[str, Any],
    defaults: dict[str, Any],
    vocab_size: int,
    end_ids: frozenset[int],
    grammar: str,
    index: int,
) -> Sampling:
    """The settings for the choice of that `index`."""
    chosen = defaults | {name: params[name] for name in defaults if params.get(name) is not None}
    if chosen["seed"] is not None:
        chosen["seed"] += index
    bias = read_logit_bias(params.get("logit_bias") or {}, vocab_size)
    if params.get("ignore_eos") and grammar:
        # Nothing may follow a grammar's end, so the answer goes on only for as long as it can.
        bias |= {token: BANNED for token in end_ids if token < vocab_size}
    elif params.get("ignore_eos"):
        end_ids = frozenset()
    return Sampling(
        **chosen, stop_ids=end_ids, logit_bias=bias, logprobs=_top_count(params), grammar=grammar
    )


def read_logit_bias(given: Mapping[Any, Any], vocab_size: int) -> dict[int, float]:
    def refuse(what: str) -> Exception:
        return invalid(f"parameter 'logit_bias' {what}", "logit_bias")

    if len(given) > _MOST_BIASES:
        raise refuse(f"takes at most {_MOST_BIASES} tokens, got {len(given)}")
    bias = {}
    for key, amount in given.items():
        name = str(key)
        if not (name.isascii() and name.isdigit() and len(name) < 20):
            raise refuse(f"takes token ids as its keys, got {key!r:.80}")
        if int(name) >= vocab_size:
            raise refuse(f"has the token id {name}, outside the vocabulary of {vocab_size}")
        if type(amount) not in (int, float) or not abs(amount) <= _LARGEST_BIAS:
            raise refuse(f"takes numbers from -100 to 100, got {amount!r:.80} for token {name}")
        bias[int(name)] = BANNED if amount == -_LARGEST_BIAS else float(amount)
    return bias


def _top_count(params: Mapping[str, Any]) -> int | None:
    count = params.get("top_logprobs") or 0
    if count and not params.get("logprobs"):
        raise invalid("parameter 'top_logprobs' needs 'logprobs' to be true", "top_logprobs")
    return count if params.get("logprobs") else None


def logprobs_entry(token: int, logprobs: Logprobs) -> dict[str, Any]:
    """An item of a chunk's `data["logprobs"]`."""
    top = [{"id": each, "logprob": logprob} for each, logprob in logprobs.top]
    return {"id": token, "logprob": logprobs.chosen, "top_logprobs": top}
