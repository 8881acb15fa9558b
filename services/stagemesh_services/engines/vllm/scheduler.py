"""Our grammars inside vLLM's scheduler, whose runners apply the masks, and word of who waits.

vLLM's own llguidance backend knows one end token, compiles every request's grammar anew, and ends
an answer whose grammar has failed with "stop". It would also make vLLM load a tokenizer at start.
"""

from __future__ import annotations

import copy
import faulthandler
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from transformers import AutoTokenizer
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.request import RequestStatus
from vllm.v1.structured_output.request import StructuredOutputRequest

from stagemesh.process.signals import SHOW_STACKS
from stagemesh_services.engines.grammar import Grammars

# For a place in the batch or the cache, and not for a next turn or a grammar.
_QUEUED = (RequestStatus.WAITING, RequestStatus.PREEMPTED)


def with_grammars(vllm_config: Any, **others: Any) -> Any:
    """Stands in for the scheduler's class, and extends the one that vLLM would have used."""
    faulthandler.register(SHOW_STACKS, file=2)  # This is the first of our code in vLLM's core.
    config = copy.copy(vllm_config.scheduler_config)
    config.scheduler_cls = vllm_config.additional_config["stagemesh"]["scheduler"]
    extended = type(
        "Scheduler", (_Masking, _KeepingIds, _Reporting, config.get_scheduler_cls()), {}
    )
    return extended(vllm_config=vllm_config, **others)


class _KeepingIds:
    def add_request(self, request: Any) -> None:
        """vLLM puts id 0 under each row of embeds, and its second runner would penalise that."""
        if request.prompt_is_token_ids and request.sampling_params.repetition_penalty != 1:
            request._all_token_ids[:] = request.prompt_token_ids
        super().add_request(request)  # type: ignore[misc]


class _Reporting:
    waiting: Iterable[Any]
    kv_holding_waiting: Iterable[Any]

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        """They only count the requests that wait. Names travel in the field for LoRA adapters."""
        stats = super().make_stats(*args, **kwargs)  # type: ignore[misc]
        if stats is not None:
            queued = chain(self.waiting, self.kv_holding_waiting)
            stats.waiting_lora_adapters = {r.request_id: 1 for r in queued if r.status in _QUEUED}
        return stats


class _Masking:
    requests: dict[str, Any]

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._scheduler: Any = super()
        self._mask_words = -(-arguments["vllm_config"].model_config.get_vocab_size() // 32)
        self._compiler = ThreadPoolExecutor(thread_name_prefix="grammar")
        self._grammars: Any = None

    def add_request(self, request: Any) -> None:
        params = request.sampling_params
        if grammar := (params.extra_args or {}).get("grammar"):
            load = partial(_load_tokenizer, params.extra_args["tokenizer"])
            self._grammars = self._grammars or Grammars(load, params.stop_token_ids)
            structured = StructuredOutputRequest(StructuredOutputsParams(grammar=grammar))
            structured.grammar = self._compiler.submit(_Answer, self._grammars, grammar, request)
            request.structured_output_request = structured
            request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        self._scheduler.add_request(request)

    def get_grammar_bitmask(self, scheduler_output: Any) -> Any:
        """vLLM calls it while the model runs."""
        if not scheduler_output.has_structured_output_requests:
            return None
        answers = {
            name: request.structured_output_request.grammar
            for name in scheduler_output.num_scheduled_tokens
            if (request := self.requests.get(name))
            and request.use_structured_output
            and not request.is_prefill_chunk
        }
        if not answers:
            return None
        filled = np.empty((len(answers), self._grammars.words), np.int32)
        self._grammars.fill([answer.matcher for answer in answers.values()], filled)
        masks = np.zeros((len(answers), self._mask_words), np.int32)
        masks[:, : filled.shape[1]] = filled[:, : self._mask_words]
        for answer, mask in zip(answers.values(), masks, strict=True):
            answer.mask = mask
        return GrammarOutput(list(answers), masks, [0] * len(answers))

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if (structured := request.structured_output_request) is not None:
            request.structured_output_request = None
            if isinstance(structured.grammar, _Answer):
                structured.grammar.matcher.close()
        return self._scheduler._free_request(request, *args, **kwargs)


class _Answer:
    """What vLLM takes for a request's grammar."""

    mask: np.ndarray

    def __init__(self, grammars: Grammars, grammar: str, request: Any) -> None:
        self.matcher, self._request = grammars.matcher(grammar), request

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        """False ends the request with an error, and the stage reads why in its `stop_reason`."""
        (token,) = tokens
        self.matcher.tokens.append(token)
        if self.matcher.error:
            self._request.stop_reason = self.matcher.error
            return False
        # Where no logit is finite, vLLM still picks a token.
        return bool(self.mask[token // 32] >> token % 32 & 1)


def _load_tokenizer(folder: str) -> Any:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
