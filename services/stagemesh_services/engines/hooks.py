"""A stage's plugin and its hidden states, as both engines run them."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import index
from typing import Any

import torch
from grpc import StatusCode

from stagemesh.chunk import Chunk
from stagemesh.errors import MeshError, invalid
from stagemesh.pipeline.importing import import_target
from stagemesh.pipeline.spec import CodeSpec
from stagemesh.plugin import Batch, ModelPlugin, Outputs, PluginRequest, Sharing
from stagemesh_services.engines.interface import StepOutput, shared_start

logger = logging.getLogger(__name__)

Copy = Callable[[torch.Tensor], torch.Tensor]


class FrameMaker(ModelPlugin):
    """What the torch engine asks of a `FramePlugin`, beside a plugin's hooks."""

    def draw_frames(self, tokens: torch.Tensor, hidden: torch.Tensor, batch: Batch) -> torch.Tensor:
        """A frame for each slot's token and its state. It waits for no GPU and changes nothing."""
        raise NotImplementedError

    def keep_frame(self, slot: int, frame: Any) -> None:
        """The frame has joined the slot's answer."""
        raise NotImplementedError


@dataclass(frozen=True)
class HookSettings:
    plugin: CodeSpec | None = None
    hidden_states: bool = False
    # An index into transformers' `hidden_states`. None is the last.
    hidden_layer: int | None = None
    # The model family's own plugins, which run before the pipeline's.
    own: tuple[ModelPlugin, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.plugin or self.hidden_states or self.own)

    def plugin_class(self) -> type[ModelPlugin]:
        if self.plugin is None:
            return ModelPlugin
        target = import_target(self.plugin.uses, None)
        if not (isinstance(target, type) and issubclass(target, ModelPlugin)):
            raise invalid(f"plugin '{self.plugin.uses}' must subclass stagemesh.ModelPlugin")
        return target

    def defines(self, hook: str) -> bool:
        classes = [self.plugin_class(), *map(type, self.own)]
        return any(getattr(each, hook) is not getattr(ModelPlugin, hook) for each in classes)


class Hooks:
    """Runs plugins beside the model. A step is `before`, layers, `after`, head, `logits`."""

    def __init__(self, settings: HookSettings, model: Any, layers: int, step_tokens: int) -> None:
        self._plugins = list(settings.own)
        if settings.plugin:
            self._plugins.append(settings.plugin_class()(model, settings.plugin.args))
        # The plugins that have taken each.
        self.slots: dict[int, list[ModelPlugin]] = {}
        self.has_own = bool(settings.own)
        self.frame_maker = next((p for p in settings.own if isinstance(p, FrameMaker)), None)
        self._gates = [p for p in self._plugins if _defines(p, "ready")]
        self.may_wait = bool(self._gates)
        self.emits_states = settings.hidden_states
        self.may_share = all(type(p).sharing is not ModelPlugin.sharing for p in self._plugins)
        self._layer = None if settings.hidden_layer == layers else settings.hidden_layer
        # What the chosen layer gave in the present step.
        self.layer_output: Any = None
        self._embeds: Any = None
        if self._layer:
            if self._layer > layers:
                raise invalid(f"hidden_layer is {self._layer}, but the model has {layers} layers")
            _find_layers(model, layers)[self._layer - 1].register_forward_hook(self._capture)
        self.example_inputs: dict[str, Any] = {}
        for plugin in self._plugins:
            with torch.inference_mode():
                example = plugin.dummy_run(step_tokens)
            if not isinstance(example, dict | None):
                raise invalid(f"dummy_run must return a dict or None, got {example!r:.80}")
            self.example_inputs |= example or {}

    @torch.inference_mode()
    def add(self, slot: int, request: PluginRequest) -> None:
        self.slots[slot] = []
        try:
            for plugin in self._plugins:
                plugin.on_add_request(slot, request)
                self.slots[slot].append(plugin)
        except BaseException:
            self.remove(slot)
            raise

    @torch.inference_mode()
    def remove(self, slot: int) -> None:
        for plugin in self.slots.pop(slot, ()):
            try:
                plugin.on_remove_request(slot)
            except BaseException:
                logger.exception("on_remove_request failed")  # The request is over.

    def sharing(self, slot: int) -> tuple[bytes, int]:
        """The plugins' keys as one, and how many positions all of them let the slot share."""
        keys, length = [], sys.maxsize
        for plugin in self._plugins:
            if (given := plugin.sharing(slot)) is None:
                return b"", 0
            # Any other key could print the same as one that differs from it.
            if not (isinstance(given, Sharing) and isinstance(given.key, str | bytes)):
                wanted = "None, or a Sharing whose key is str or bytes"
                raise TypeError(f"sharing must return {wanted}, got {given!r:.80}")
            keys.append(given.key)
            length = length if given.length is None else min(length, index(given.length))
        return repr(keys).encode() if any(keys) else b"", length

    def feed(self, slot: int, chunk: Chunk) -> None:
        for plugin in self._plugins:
            plugin.on_input(slot, chunk)

    def ready(self, slot: int) -> bool:
        return all(plugin.ready(slot) for plugin in self._gates)

    def before(self, batch: Batch) -> dict[str, Any]:
        """The model's keyword arguments, `inputs_embeds` among them."""
        inputs: dict[str, Any] = {}
        for plugin in self._plugins:
            extra = plugin.prepare_extra_inputs(batch)
            if not isinstance(extra, dict):
                raise TypeError(f"prepare_extra_inputs must return a dict, got {extra!r:.80}")
            inputs |= extra
            if "inputs_embeds" in extra:
                embeds = _like(batch.embeds, extra["inputs_embeds"], "inputs_embeds")
                batch = replace(batch, embeds=embeds)
        if self._layer == 0:
            self._embeds = batch.embeds.clone()
        return inputs | {"inputs_embeds": batch.embeds}

    def logits(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        for plugin in self._plugins:
            logits = _like(logits, plugin.process_logits(logits, batch), "process_logits' result")
        return logits

    def after(self, hidden: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, list[StepOutput]]:
        """`postprocess`, with a copy of what it gave each slot."""
        hidden, by_slot = self.postprocess(hidden, batch)
        outputs = []
        for slot, rows, positions in zip(batch.slots, batch.rows, batch.positions, strict=True):
            data = snapshot(by_slot.get(slot, {}), torch.clone)
            states = self.emitted(hidden)[rows].clone() if self.emits_states else None
            outputs.append(StepOutput(positions.start, positions.stop, data, states))
        return hidden, outputs

    def postprocess(self, hidden: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, Outputs]:
        by_slot: Outputs = {}
        for plugin in self._plugins:
            if not _defines(plugin, "postprocess"):
                continue
            given = {slot: by_slot.get(slot, {}) for slot in batch.slots}
            changed, made = plugin.postprocess(hidden, dict(given), batch)
            hidden = _like(hidden, changed, "the hidden states from postprocess")
            if strays := [key for key in made if key not in given]:
                raise ValueError(
                    f"multimodal_outputs maps the batch's slots to dicts, got {strays}"
                )
            # A plugin that sets a dict of its own must not drop what the family's has put there.
            by_slot = {slot: {**by_slot.get(slot, {}), **made.get(slot, {})} for slot in given}
        return hidden, by_slot

    def emitted(self, hidden: torch.Tensor) -> torch.Tensor:
        """The step's states after the chosen layer. `hidden` are the last."""
        return {None: hidden, 0: self._embeds}.get(self._layer, self.layer_output)

    def _capture(self, layer: Any, inputs: Any, output: Any) -> None:
        # A layer of vLLM's leaves adding its residual to the next.
        parts = output[:2] if isinstance(output, tuple) else (output,)
        self.layer_output = (
            torch.stack([part for part in parts if part is not None]).sum(0).flatten(0, -2)
        )


def _defines(plugin: ModelPlugin, hook: str) -> bool:
    return getattr(getattr(plugin, hook), "__func__", None) is not getattr(ModelPlugin, hook)


def _find_layers(model: Any, count: int) -> Any:
    for module in model.modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == count:
            return module
    raise invalid(f"hidden_layer is set, but {type(model).__name__} has no list of its layers")


def _like(original: torch.Tensor, given: Any, what: str) -> torch.Tensor:
    if not isinstance(given, torch.Tensor) or given.shape != original.shape:
        got = list(given.shape) if isinstance(given, torch.Tensor) else type(given).__name__
        raise ValueError(f"{what} must be a tensor of shape {list(original.shape)}, got {got}")
    return given.to(original)


def snapshot(value: Any, copy: Copy) -> Any:
    """A copy, since the next step may run, and reuse a buffer, before this is sent."""
    if isinstance(value, dict):
        return {name: snapshot(item, copy) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [snapshot(item, copy) for item in value]
    if isinstance(value, torch.Tensor):
        return copy(value)
    return value.copy() if hasattr(value, "copy") else value


def as_failure(error: BaseException) -> MeshError:
    """How a request ends when its step raised, even SystemExit. Call it while handling `error`."""
    if isinstance(error, MeshError):
        return error
    logger.exception("a request failed in the engine")
    out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
    code = StatusCode.RESOURCE_EXHAUSTED if out_of_memory else StatusCode.INTERNAL
    return MeshError(code, f"{type(error).__name__}: {error}")


class Progress:
    """How much of a request's sequence has been sent on, so that no position is sent twice."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._sent = 0

    def begin(self, prompt: list[int]) -> None:
        self._sent = min(self._sent, shared_start(self._tokens, prompt), len(prompt) - 1)
        self._tokens = list(prompt)

    def take(self, token: int | None, output: StepOutput | None) -> dict[str, Any]:
        """The `data` for a step's chunk."""
        if token is not None:
            self._tokens.append(token)
        if output is None or output.end <= self._sent:
            return {}
        start, self._sent = max(self._sent, output.start), output.end
        if output.hidden is None:
            return output.data
        hidden = output.hidden[start - output.start :]
        return {**output.data, "hidden_states": hidden, "hidden_start": start}
