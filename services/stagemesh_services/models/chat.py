"""The `chat` stage: a causal language model with its tokenizer, chat template and sampling."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, closing
from typing import Any, ClassVar

from stagemesh import Chunk, Param, Request
from stagemesh.errors import invalid
from stagemesh.params import resolve
from stagemesh_services.checkpoints import load_tokenizer
from stagemesh_services.engines import torch_engine
from stagemesh_services.engines.conversation import Conversation, read_turns
from stagemesh_services.engines.interface import Engine, Sampling, Token
from stagemesh_services.engines.runner import load_model
from stagemesh_services.engines.text_stream import Detokenizer, StopStrings

ARGS = {
    "engine": Param(str, "torch", choices=("torch", "vllm")),
    "dtype": Param(str, "auto", choices=("auto", "float32", "bfloat16", "float16")),
    **torch_engine.ARGS,
}
_MAX_STOPS = 64
_MAX_STOP_LENGTH = 256


class Chat:
    params: ClassVar[dict[str, Param]] = {
        "system": Param(str, None, "The system message, unless the messages have one."),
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
        "stop": Param(list, [], "Strings that end the answer and are left out of it."),
        "ignore_eos": Param(bool, False, "Carries on past the end-of-sequence token."),
    }

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        args = resolve(ARGS, args, "argument")
        if args.pop("engine") != "torch":
            raise invalid("the vllm engine is not available in this version; use `engine: torch`")
        if not model:
            raise invalid("the chat stage needs a `model`: a checkpoint's folder or Hub id")
        network = load_model(model, device, args.pop("dtype"))
        self._tokenizer = load_tokenizer(model)
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        self._defaults = _sampling_defaults(network.generation_config)
        self._eos_ids = _eos_ids(network.generation_config, self._tokenizer)
        self._engine: Engine = torch_engine.TorchEngine(network, **args)

    def close(self) -> None:
        self._engine.close()

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        sampling = self._sampling(request.params)
        stops = _checked_stops(request.params["stop"])
        conversation = Conversation(self._tokenizer, request.params["system"])
        turns = read_turns(request.inputs, self._engine.context_length, self._longest_token)
        with closing(self._engine.session()) as session:
            async for turn in turns:
                prompt = await asyncio.to_thread(conversation.prompt, turn)
                if prompt is None:
                    continue
                before = prompt[-1:] if conversation.continues_text else []
                texts, token_ids = [], []
                answer = self._answer(session.generate(prompt, sampling), before, stops)
                async with aclosing(answer):
                    async for chunk in answer:
                        texts.append(chunk.text)
                        token_ids += chunk.token_ids
                        yield chunk
                conversation.answered("".join(texts), token_ids)

    async def _answer(
        self, tokens: AsyncGenerator[Token, None], before: list[int], stops: list[str]
    ) -> AsyncGenerator[Chunk, None]:
        stop_strings = StopStrings(stops)
        async with aclosing(tokens):
            token = await anext(tokens)
            # Only now has the engine checked the prompt's ids.
            detokenizer = Detokenizer(self._decode, before)
            while True:
                text = "" if token.finish_reason == "stop" else detokenizer.push(token.id)
                if token.finish_reason:
                    text += detokenizer.flush()
                text = stop_strings.push(text, last=bool(token.finish_reason))
                if reason := "stop" if stop_strings.found else token.finish_reason:
                    break
                yield Chunk(text=text, token_ids=[token.id])
                token = await anext(tokens)
        yield Chunk(text=text, token_ids=[token.id], finish_reason=reason, segment_end=True)

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(
            token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def _sampling(self, params: dict[str, Any]) -> Sampling:
        return Sampling(
            max_tokens=params["max_tokens"],
            seed=params["seed"],
            stop_ids=frozenset() if params["ignore_eos"] else self._eos_ids,
            **{
                name: default if params[name] is None else params[name]
                for name, default in self._defaults.items()
            },
        )


def _sampling_defaults(config: Any) -> dict[str, Any]:
    temperature = 1.0 if config.temperature is None else config.temperature
    return {
        "temperature": temperature if config.do_sample else 0.0,
        "top_p": config.top_p or 1.0,
        "top_k": max(config.top_k or 0, 0),
        "repetition_penalty": config.repetition_penalty or 1.0,
    }


def _eos_ids(config: Any, tokenizer: Any) -> frozenset[int]:
    ids = tokenizer.eos_token_id if config.eos_token_id is None else config.eos_token_id
    return frozenset([ids] if isinstance(ids, int) else ids or [])


def _checked_stops(stops: list[Any]) -> list[str]:
    if len(stops) > _MAX_STOPS:
        raise invalid(f"parameter 'stop' takes at most {_MAX_STOPS} strings, got {len(stops)}")
    for stop in stops:
        if not isinstance(stop, str) or not 0 < len(stop) <= _MAX_STOP_LENGTH:
            raise invalid(
                f"parameter 'stop' takes strings of 1 to {_MAX_STOP_LENGTH} characters, "
                f"got {stop!r:.80}"
            )
    return stops
