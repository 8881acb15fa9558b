"""An autoregressive model on either engine, with no text in it: a prompt in, token ids out."""

from __future__ import annotations

import asyncio
import copy
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from stagemesh import Chunk, ModelPlugin, Param, Request, invalid
from stagemesh.pipeline.spec import CPU_WEIGHTS, ENGINES
from stagemesh.plugin import PluginRequest
from stagemesh.telemetry.meter import current_meter
from stagemesh_services.engines.choice import TORCH_HOOKS, has_vllm, wants_vllm
from stagemesh_services.engines.grammar import Grammars
from stagemesh_services.engines.hooks import HookSettings, Progress
from stagemesh_services.engines.interface import (
    EMBEDDED,
    Engine,
    Origin,
    Sampling,
    Session,
    shared_start,
)
from stagemesh_services.engines.torch.engine import ARGS, TorchEngine
from stagemesh_services.engines.torch.runner import NotInt8
from stagemesh_services.kit.checkpoint import Checkpoint
from stagemesh_services.kit.prompt import Positions, Prompt
from stagemesh_services.kit.sampling import (
    CODE_PARAMS,
    TEXT_PARAMS,
    checkpoint_defaults,
    logprobs_entry,
    read_sampling,
)

log = logging.getLogger(__name__)


class LanguageModel:
    """A model on an engine. Its stage takes over its `args`, `params`, `watch` and `close`.

    `load` gives the causal model for the torch engine, where `AutoModelForCausalLM` cannot. Such a
    model runs on vLLM only with `vllm_model`, the "module:Class" that implements it there.

    `plugin` is the family's own, and runs before any that the pipeline names. With it, or with
    several `position_axes`, each answer has a slot of its own, whose `data` holds its "prompt".
    Such a model is on vLLM only under `engine: vllm`, and `plugin` is then pickled for its workers.
    """

    args: ClassVar[dict[str, Param]] = {
        "engine": Param(str, "auto", choices=ENGINES),
        "plugin": Param(dict, None, "The stage's `plugin` key."),
        "cpu_weights": Param(str, "float", "The stage's `cpu_weights` key.", choices=CPU_WEIGHTS),
        **Checkpoint.args,
        "load_format": replace(Checkpoint.args["load_format"], default=None),  # the engine's own
        "hidden_states": Param(bool, False, "Streams the hidden state of every position."),
        "hidden_layer": Param(int, None, "Takes them after this many layers.", minimum=0),
        **ARGS,
    }
    # For a model that vLLM cannot run.
    torch_args: ClassVar = args | {"engine": Param(str, "auto", choices=("auto", "torch"))}
    params: ClassVar[dict[str, Param]] = CODE_PARAMS | TEXT_PARAMS
    # For a model that writes codes and not text.
    code_params: ClassVar[dict[str, Param]] = CODE_PARAMS

    def __init__(
        self,
        checkpoint: Checkpoint,
        args: dict[str, Any],
        load: Callable[[], Any] | None = None,
        *,
        vllm_model: str | None = None,
        plugin: ModelPlugin | None = None,
        position_axes: int = 1,
        stop_ids: Collection[int] | None = None,
    ) -> None:
        if args["hidden_layer"] is not None and not args["hidden_states"]:
            raise invalid("hidden_layer is read only with `hidden_states: true`")
        own = [Positions(position_axes, checkpoint.device)] if position_axes > 1 else []
        self._own = (*own, plugin) if plugin else (*own,)
        hooks = HookSettings(args["plugin"], args["hidden_states"], args["hidden_layer"], self._own)
        # Whether a plugin takes a turn's chunks as they come.
        self.is_fed = hooks.defines("on_input")
        self._defaults = checkpoint_defaults(checkpoint.generation_config)
        self.stop_ids = frozenset(_end_ids(checkpoint) if stop_ids is None else stop_ids)
        self._grammars = Grammars(lambda: checkpoint.tokenizer, self.stop_ids)
        self._engine: Engine
        fits_vllm = vllm_model or not (load or self._own)
        if self._own and args["engine"] != "vllm":
            fits_vllm = False  # Plugins cost vLLM its graphs and its prefix cache.
        if args["engine"] == "vllm" and not fits_vllm:
            raise invalid("this model runs on `engine: torch` only")
        if fits_vllm and wants_vllm(args["engine"], checkpoint.device):
            self._engine = _on_vllm(checkpoint, args, vllm_model, hooks, self._grammars)
        else:
            if wants_vllm(args["engine"], checkpoint.device):  # Its stage has logged otherwise.
                log.warning("engine torch after all, since vLLM cannot run this model")
            self._engine = _on_torch(checkpoint, args, load, hooks, self._grammars)
        self.context_length = self._engine.context_length
        self.watch, self.close = self._engine.watch, self._engine.close

    def check_grammar(self, grammar: str, param: str) -> None:
        """Refuses, as a fault of `param`, a grammar that would not be wholly enforced. Blocks."""
        self._grammars.check(grammar, param)

    async def generate(
        self,
        request: Request,
        prompt: Prompt,
        inputs: AsyncIterator[Chunk] | None = None,
        *,
        grammar: str = "",
        index: int = 0,
        spent: int = 0,
    ) -> AsyncGenerator[Chunk, None]:
        """One chunk for each token, sampled by the request's `params`. The last closes the turn.

        The request's next answer reuses the work on what its prompt shares with this one. `inputs`
        go to the plugins' `on_input`, up to the end of the turn.

        With `grammar`, in llguidance's Lark, an answer that finishes with "stop" matches it.
        `index` numbers the answers to one prompt, which may run at once, and is added to the seed.
        `spent` tokens of `max_tokens` have gone to an earlier part of the answer.
        """
        current_meter().context_tokens = self.context_length
        size = self._engine.output_size
        sampling = read_sampling(
            request.params, self._defaults, size, self.stop_ids, grammar, index
        )
        sampling = replace(sampling, max_tokens=sampling.max_tokens - spent)
        if sampling.max_tokens < 1:
            yield Chunk(finish_reason="length", segment_end=True)
            return
        # The conversation carries on from the first choice, so only that one's slot is kept.
        idle = _Idle(is_closed=True) if index else request.kept(self, _Idle)
        slot, idle.slot = idle.slot, None
        if slot is not None and not slot.has_same_rows(prompt):
            slot.session.close()
            slot = None
        slot = slot or _Slot(self._engine.session(self._for_plugins(request, prompt, sampling)))
        slot.prompt = prompt
        slot.progress.begin(prompt.ids)
        feeding = asyncio.create_task(_feed(slot.session, inputs)) if inputs else None
        # A plugin that is fed a turn as it comes cannot drop half of one, so it starts afresh.
        is_whole = not feeding
        try:
            if feeding:
                await asyncio.sleep(0)  # It feeds what has come already, before the first step.
            origin = Origin(prompt.keys, prompt.positions)
            tokens = slot.session.generate(prompt.ids, sampling, prompt.rows, origin)
            async with aclosing(tokens):
                async for token, reason, output, logprobs in tokens:
                    data = slot.progress.take(token, output)
                    if token is not None and logprobs:
                        data = data | {"logprobs": [logprobs_entry(token, logprobs)]}
                    if reason:
                        data = data | {"prompt_tokens": len(prompt.ids)}
                    if token is not None or data:
                        ids = [] if token is None else [token]
                        yield Chunk(
                            "", ids, data=data, finish_reason=reason, segment_end=bool(reason)
                        )
            if feeding:
                await feeding
            is_whole = True
        finally:
            if feeding:
                feeding.cancel()
            if is_whole and not (self._own or idle.slot or idle.is_closed):
                idle.slot = slot
            else:
                slot.session.close()

    def _for_plugins(self, request: Request, prompt: Prompt, sampling: Sampling) -> PluginRequest:
        if not self._own:
            return PluginRequest(request.id, request.params, prompt.data)
        settled = (*self._defaults, "stop_ids")
        params = request.params | {name: getattr(sampling, name) for name in settled}
        return PluginRequest(request.id, params, prompt.data | {"prompt": prompt})


@dataclass
class _Slot:
    session: Session
    prompt: Prompt = field(default_factory=lambda: Prompt([]))
    progress: Progress = field(default_factory=Progress)

    def has_same_rows(self, new: Prompt) -> bool:
        """An engine tells by the ids what it has cached, and all rows have the same id."""
        old = self.prompt
        if old.rows is None or new.rows is None:
            return True
        count = new.ids[: shared_start(old.ids, new.ids)].count(EMBEDDED)
        return torch.equal(old.rows[:count].to(new.rows), new.rows[:count])


@dataclass
class _Idle:
    """A request's slot between its answers."""

    slot: _Slot | None = None
    is_closed: bool = False

    def close(self) -> None:
        self.is_closed = True
        if self.slot:
            self.slot.session.close()


async def _feed(session: Session, inputs: AsyncIterator[Chunk]) -> None:
    try:
        async for chunk in inputs:
            session.feed(chunk)
            if chunk.segment_end:
                return
    except Exception:
        session.feed(Chunk(segment_end=True))  # or the answer would wait for ever
        raise
    session.feed(Chunk(segment_end=True))


def _on_torch(
    checkpoint: Checkpoint,
    args: dict[str, Any],
    load: Callable[[], Any] | None,
    hooks: HookSettings,
    grammars: Grammars,
) -> Engine:
    load = load or checkpoint.load
    options: dict[str, Any] = {name: args[name] for name in ARGS}
    options |= {"hooks": hooks, "grammars": grammars}
    if (args["cpu_weights"], args["dtype"], checkpoint.device) == ("int8", "auto", "cpu"):
        try:
            if hooks.plugin or hooks.own or hooks.hidden_layer is not None:
                raise NotInt8("a plugin or hidden_layer needs the model's own layers")
            engine = TorchEngine(_as_stored(checkpoint, load), **options, int8=True)
            log.info("the weights are in 8 bits")
            return engine
        except NotInt8 as reason:
            dtype = str(checkpoint.dtype).removeprefix("torch.")
            log.warning("the weights are in %s and not in 8 bits: %s", dtype, str(reason))
    return TorchEngine(load().to(checkpoint.device), **options)


def _as_stored(checkpoint: Checkpoint, load: Callable[[], Any]) -> Any:
    """The model with its weights as its files have them, so that none is copied."""
    wanted, stated = checkpoint.dtype, checkpoint.json("config.json")
    name = str(stated.get("dtype") or stated.get("torch_dtype"))
    checkpoint.dtype = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(name, wanted)
    try:
        return load()
    finally:
        checkpoint.dtype = wanted


def _on_vllm(
    checkpoint: Checkpoint,
    args: dict[str, Any],
    model: str | None,
    hooks: HookSettings,
    grammars: Grammars,
) -> Engine:
    if not has_vllm():
        raise invalid("`engine: vllm` needs the package vllm: pip install 'stagemesh[vllm]'")
    for hook in TORCH_HOOKS:
        if hooks.defines(hook):
            raise invalid(f"vLLM cannot run a plugin that defines {hook}; use `engine: torch`")
    from stagemesh_services.engines.vllm.engine import VllmEngine

    ours = ("engine", "plugin", "cpu_weights", "revision", "hidden_states", "hidden_layer")
    unset = {name for name, param in LanguageModel.args.items() if args[name] == param.default}
    given = {name: value for name, value in args.items() if name not in (*ours, *unset)}
    models = {model.rpartition(":")[2]: model} if model else {}
    needed: dict[str, Any] = {"hf_overrides": {"architectures": list(models)}} if model else {}
    if args["load_format"] in (None, "safetensors", "dummy"):
        source = str(checkpoint.with_weights())
    else:  # Only vLLM knows which files its other formats read.
        source, needed["revision"] = checkpoint.name, checkpoint.commit
    folder = str(checkpoint.folder)
    return VllmEngine(source, checkpoint.device, given, needed, models, hooks, grammars, folder)


def _end_ids(checkpoint: Checkpoint) -> list[int]:
    ids = checkpoint.generation_config.eos_token_id
    ids = checkpoint.tokenizer.eos_token_id if ids is None else ids
    return [ids] if isinstance(ids, int) else ids or []


class CausalModel(PreTrainedModel):
    """The layers and head inside a larger model, as a plain causal model for `LanguageModel`."""

    base_model_prefix = "model"
    _supports_attention_backend = True

    def __init__(self, layers: Any, head: torch.nn.Module, embeddings: Any = None) -> None:
        # From a bare config, or this would reset the implementations that the layers have chosen.
        super().__init__(type(layers.config).from_dict(layers.config.to_dict()))
        # The engine changes the config, which the larger model's other parts may share.
        shared, self.config = layers.config, copy.deepcopy(layers.config)
        self.config.sub_configs = {}
        for module in layers.modules():
            if getattr(module, "config", None) is shared:
                module.config = self.config
        self.model, self.lm_head = layers, head
        self.embeddings = embeddings or layers.get_input_embeddings()

    def get_input_embeddings(self) -> Any:
        return self.embeddings

    def forward(self, input_ids: Any = None, logits_to_keep: Any = 0, **inputs: Any) -> Any:
        if input_ids is not None:  # Such layers may take only embeddings.
            inputs["inputs_embeds"] = self.embeddings(input_ids)
        hidden = self.model(**inputs).last_hidden_state
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        return CausalLMOutput(logits=self.lm_head(hidden[:, kept]))
