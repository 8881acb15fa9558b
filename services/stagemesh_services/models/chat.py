"""The `chat` stage: a causal language model with its tokenizer, chat template and sampling."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, ClassVar

import torch

from stagemesh import Chunk, Param, Request
from stagemesh.errors import invalid
from stagemesh.params import resolve
from stagemesh.pipeline.spec import ENGINES, CodeSpec
from stagemesh.plugin import PluginRequest
from stagemesh_services.engines.hooks import HookSettings, Progress
from stagemesh_services.engines.interface import Engine, Sampling, Token
from stagemesh_services.engines.torch import engine
from stagemesh_services.engines.torch.runner import choose_dtype
from stagemesh_services.kit.checkpoint import (
    LOAD_FORMAT,
    check_checkpoint,
    load_format,
    load_generation_config,
    load_model,
    load_tokenizer,
)
from stagemesh_services.kit.conversation import Conversation, Message
from stagemesh_services.kit.text import Detokenizer, StopStrings
from stagemesh_services.kit.turns import TurnReader
from stagemesh_services.verify import greedy

ARGS = {
    "engine": Param(str, "auto", choices=ENGINES),
    "dtype": Param(str, "auto", choices=("auto", "float32", "bfloat16", "float16")),
    "load_format": LOAD_FORMAT,
    "hidden_states": Param(bool, False, "Streams the hidden state of every position."),
    "hidden_layer": Param(int, None, "Takes them after this many layers.", minimum=0),
    **engine.ARGS,
}
# vLLM has more formats, and checks the name itself.
_SHARED = ARGS.keys() - {"load_format"}
_MAX_STOPS = 64
_MAX_STOP_LENGTH = 256


class Chat:
    """A model family subclasses this, and overrides what stands under "For subclasses"."""

    tensors = "torch"
    openai_tasks: tuple[str, ...] = ("chat",)
    reference = greedy.CHAT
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
        if not model:
            raise invalid("the chat stage needs a `model`: a checkpoint's folder or Hub id")
        given = {name: value for name, value in args.items() if name != "plugin"}
        on_vllm = _runs_on_vllm(given.get("engine", "auto"), device)
        ours = {name: value for name, value in given.items() if name in _SHARED or not on_vllm}
        ours = resolve(ARGS, ours, "argument")
        hooks = _hook_settings(args.get("plugin"), ours, on_vllm)
        self._has_plugin = hooks.plugin is not None
        self._feeds_plugin = hooks.defines("on_input")

        check_checkpoint(model)
        self._tokenizer = load_tokenizer(model)
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        generation_config = load_generation_config(model)
        self._defaults = _sampling_defaults(generation_config)
        self._eos_ids = _eos_ids(generation_config, self._tokenizer)

        self._engine: Engine
        if on_vllm:
            from stagemesh_services.engines.vllm.engine import VllmEngine

            for name in ("engine", "hidden_states", "hidden_layer"):
                given.pop(name, None)
            defaults = self.vllm_args(model)
            self._engine = VllmEngine(model, device, given, defaults, self.vllm_models, hooks)
        else:
            with load_format(ours["load_format"], device):
                network = self.torch_model(model, choose_dtype(ours["dtype"], device)).to(device)
            sizes = {name: ours[name] for name in engine.ARGS}
            self._engine = engine.TorchEngine(network, **sizes, hooks=hooks)

    async def watch(self) -> None:
        await self._engine.watch()

    def close(self) -> None:
        self._engine.close()

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        sampling = self._sampling(request.params)
        stops = _checked_stops(request.params["stop"])
        template_args = self.template_args(request.params)
        conversation = Conversation(
            self._tokenizer, request.params["system"], template_args, self.answer_end
        )
        reader = TurnReader(
            request.inputs,
            self._engine.context_length,
            self._longest_token,
            self._has_plugin,
            self._feeds_plugin,
        )
        progress = Progress()
        # A plugin that is fed a turn as it comes cannot drop half of one, so it starts afresh.
        interruptible = nullcontext if self._feeds_plugin else request.interruptible
        with ExitStack() as stack:
            session = None
            while True:
                turn, said = None, []
                with interruptible():
                    if (turn := await reader.next_turn()) is None:
                        return
                    conversation.keep_only(request.heard)
                    making = asyncio.ensure_future(asyncio.to_thread(conversation.prompt, turn))
                    if (prompt := await asyncio.shield(making)) is None:
                        continue
                    if session is None:
                        session = self._engine.session(self._plugin_request(request, reader))
                        stack.callback(session.close)
                    before = prompt[-1:] if conversation.continues_text else []
                    progress.begin(prompt)
                    tokens = session.generate(prompt, sampling, conversation.embeds)
                    async with (
                        reader.feeding(session.feed),
                        aclosing(self._answer(tokens, before, stops, progress)) as raw,
                        aclosing(self.parse_answer(raw, request.params)) as answer,
                    ):
                        async for chunk in answer:
                            if chunk.segment_end:
                                chunk.data["prompt_tokens"] = len(prompt)
                            said.append(_without_hidden_states(chunk))
                            yield chunk
                # An interruption does not stop the thread that is changing the history.
                while turn is not None and not making.done():
                    with interruptible():
                        await asyncio.wait([making])
                if turn is not None and making.result() is not None:
                    token_ids = [token for chunk in said for token in chunk.token_ids]
                    conversation.answered(turn.number, self.history_message(said), token_ids)

    # For subclasses.

    skip_special_tokens: ClassVar[bool] = True
    # Where another stage makes the prompts, as embeds: the template's token after each answer.
    answer_end: ClassVar[str | None] = None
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

    def _plugin_request(self, request: Request, reader: TurnReader) -> PluginRequest | None:
        if not self._has_plugin:
            return None
        return PluginRequest(request.id, request.params, reader.take_data())

    async def _answer(
        self,
        tokens: AsyncGenerator[Token, None],
        before: list[int],
        stops: list[str],
        progress: Progress,
    ) -> AsyncGenerator[Chunk, None]:
        stop_strings, detokenizer = StopStrings(stops), None
        async with aclosing(tokens):
            while True:
                token, reason, output = await anext(tokens)
                data = progress.take(token, output)
                if token is None:
                    if data:
                        yield Chunk(data=data)
                    continue
                # Not sooner: only now has the engine checked the prompt's ids.
                detokenizer = detokenizer or Detokenizer(self._decode, before)
                text = "" if reason == "stop" else detokenizer.push(token)
                if reason:
                    text += detokenizer.flush()
                text = stop_strings.push(text, last=bool(reason))
                chunk = Chunk(text=text, token_ids=[token], data=data)
                if reason := "stop" if stop_strings.found else reason:
                    break
                yield chunk
        yield replace(chunk, finish_reason=reason, segment_end=True)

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


def _runs_on_vllm(engine: Any, device: str) -> bool:
    installed = find_spec("vllm") is not None
    if engine == "vllm" and not installed:
        raise invalid("`engine: vllm` needs the package vllm: pip install 'stagemesh[vllm]'")
    return engine == "vllm" or (engine == "auto" and installed and device != "cpu")


def _hook_settings(plugin: Any, args: dict[str, Any], on_vllm: bool) -> HookSettings:
    if not isinstance(plugin, CodeSpec | None):
        raise invalid("`plugin` is a key of the stage, not one of its args")
    if args["hidden_layer"] is not None and not args["hidden_states"]:
        raise invalid("hidden_layer is read only with `hidden_states: true`")
    hooks = HookSettings(plugin, args["hidden_states"], args["hidden_layer"])
    for hook in ("on_input", "ready"):
        if hooks.defines(hook) and on_vllm:
            raise invalid(f"vLLM cannot run a plugin that defines {hook}; use `engine: torch`")
    return hooks


def _without_hidden_states(chunk: Chunk) -> Chunk:
    """History has no use for them, and a long answer's are large."""
    if "hidden_states" not in chunk.data:
        return chunk
    return replace(chunk, data={k: v for k, v in chunk.data.items() if k != "hidden_states"})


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
