"""The `chat` stage: a causal language model with its tokenizer, chat template and sampling."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, closing
from typing import Any, ClassVar

import torch

from stagemesh import Chunk, Param, Request
from stagemesh.errors import invalid
from stagemesh.params import resolve
from stagemesh_services.checkpoints import (
    check_checkpoint,
    load_generation_config,
    load_model,
    load_tokenizer,
)
from stagemesh_services.engines import torch_engine
from stagemesh_services.engines.conversation import Conversation, Message, read_turns
from stagemesh_services.engines.interface import Engine, Sampling, Token
from stagemesh_services.engines.runner import choose_dtype
from stagemesh_services.engines.text_stream import Detokenizer, StopStrings

ARGS = {
    "engine": Param(str, "torch", choices=("torch", "vllm")),
    "dtype": Param(str, "auto", choices=("auto", "float32", "bfloat16", "float16")),
    **torch_engine.ARGS,
}
_MAX_STOPS = 64
_MAX_STOP_LENGTH = 256


class Chat:
    """A model family subclasses this, and overrides what stands under "For subclasses"."""

    tensors = "torch"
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
        check_checkpoint(model)
        network = self.torch_model(model, choose_dtype(args.pop("dtype"), device)).to(device)
        self._tokenizer = load_tokenizer(model)
        generation_config = load_generation_config(model)
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        self._defaults = _sampling_defaults(generation_config)
        self._eos_ids = _eos_ids(generation_config, self._tokenizer)
        self._engine: Engine = torch_engine.TorchEngine(network, **args)

    def close(self) -> None:
        self._engine.close()

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        sampling = self._sampling(request.params)
        stops = _checked_stops(request.params["stop"])
        template_args = self.template_args(request.params)
        conversation = Conversation(self._tokenizer, request.params["system"], template_args)
        turns = read_turns(request.inputs, self._engine.context_length, self._longest_token)
        with closing(self._engine.session()) as session:
            async for turn in turns:
                prompt = await asyncio.to_thread(conversation.prompt, turn)
                if prompt is None:
                    continue
                before = prompt[-1:] if conversation.continues_text else []
                tokens = session.generate(prompt, sampling, conversation.embeds)
                said = []
                async with (
                    aclosing(self._answer(tokens, before, stops)) as raw,
                    aclosing(self.parse_answer(raw, request.params)) as answer,
                ):
                    async for chunk in answer:
                        said.append(chunk)
                        yield chunk
                token_ids = [token for chunk in said for token in chunk.token_ids]
                conversation.answered(self.history_message(said), token_ids)

    # For subclasses.

    skip_special_tokens: ClassVar[bool] = True
    # Architectures that vLLM lacks, each with the "module:Class" that implements it there.
    vllm_models: ClassVar[dict[str, str]] = {}

    def torch_model(self, checkpoint: str, dtype: torch.dtype) -> Any:
        """The transformers causal model that the torch engine runs."""
        return load_model(checkpoint, dtype)

    def vllm_args(self, checkpoint: str) -> dict[str, Any]:
        """Engine arguments that the model needs. The operator's come on top."""
        return {}

    def template_args(self, params: dict[str, Any]) -> dict[str, Any]:
        """What the chat template gets besides the messages."""
        return {}

    def parse_answer(
        self, chunks: AsyncGenerator[Chunk, None], params: dict[str, Any]
    ) -> AsyncGenerator[Chunk, None]:
        """Rewrites one answer. Every token id, and the last chunk's marks, must come through."""
        return chunks

    def history_message(self, answer: list[Chunk]) -> Message:
        """How later turns see what `parse_answer` gave."""
        return {"role": "assistant", "content": "".join(chunk.text for chunk in answer)}

    # The rest.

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
            token_ids,
            skip_special_tokens=self.skip_special_tokens,
            clean_up_tokenization_spaces=False,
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
