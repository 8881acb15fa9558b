"""Our code inside vLLM's own processes: model classes, and hooks around the forward pass."""

from __future__ import annotations

import ctypes
import logging
import multiprocessing
import os
import pickle
import pkgutil
import signal
import socket
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from vllm import ModelRegistry
from vllm.platforms import current_platform

from stagemesh.errors import MeshError
from stagemesh.plugin import Batch
from stagemesh_services.engines.hooks import Hooks, HookSettings, as_failure
from stagemesh_services.engines.vllm import flashinfer
from stagemesh_services.engines.vllm.channel import FOLDER_VARIABLE, frame, pack

# Before vLLM's worker, some of whose modules import FlashInfer if they can.
flashinfer.hide_if_unusable()
if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as BaseWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as BaseWorker

_PR_SET_PDEATHSIG = 1


def register_models(models: dict[str, str]) -> None:
    for architecture, name in models.items():
        ModelRegistry.register_model(architecture, pkgutil.resolve_name(name))


class Worker(BaseWorker):
    def __init__(self, vllm_config: Any, **others: Any) -> None:
        self._settings = vllm_config.additional_config["stagemesh"]
        self._folder = Path(os.environ[FOLDER_VARIABLE])
        logging.getLogger("vllm").addHandler(_KeepCause(self._folder / "cause"))
        prctl = getattr(ctypes.CDLL(None), "prctl", None)  # Only Linux has it.
        if prctl and multiprocessing.current_process().name.startswith("VllmWorker"):
            # A child of the engine's core, which the stage has tied to itself.
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        register_models(self._settings["models"])
        super().__init__(vllm_config=vllm_config, **others)
        self._scheduled: dict[str, int] = {}

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        settings: HookSettings = pickle.loads((self._folder / "hooks").read_bytes())
        if not settings:
            return
        model = self.get_model()
        layers = self.model_config.hf_text_config.num_hidden_layers
        self._hooks = Hooks(settings, model, layers, self.scheduler_config.max_num_batched_tokens)
        self._failed: set[int] = set()
        self._plain_forward, model.forward = model.forward, self._forward
        # The step whose logits a plugin is about to change, and what it has given so far.
        self._step: tuple[Batch, dict[int, int], list[bytes]] | None = None
        self._changes_logits = settings.defines("process_logits")
        self._plain_logits, model.compute_logits = model.compute_logits, self._logits
        # Under tensor parallelism every rank runs the hooks, and the first one reports.
        self._channel = None
        if self.rank == 0:
            self._channel = socket.socket(socket.AF_UNIX)
            self._channel.connect(str(self._folder / "channel"))

    def execute_model(self, scheduler_output: Any) -> Any:
        self._scheduled = scheduler_output.num_scheduled_tokens
        try:
            return super().execute_model(scheduler_output)
        finally:
            self._scheduled = {}

    # Called by the stage, between steps. One slot may see several of vLLM's requests.

    def add_slot(self, slot: int, request: bytes) -> bytes:
        try:
            self._hooks.add(slot, pickle.loads(request))
        except BaseException as error:
            return pack(as_failure(error))
        return pack(None)

    def remove_slot(self, slot: int) -> None:
        self._hooks.remove(slot)
        self._failed.discard(slot)

    # In a step. An exception that left here would end the engine.

    def _forward(self, **inputs: Any) -> torch.Tensor:
        batch, numbers = self._batch(inputs)
        if not batch.slots:  # as in vLLM's own dummy runs
            return self._plain_forward(**inputs)
        try:
            hidden, frames = self._run(batch, numbers, inputs)
        except BaseException:
            hidden, frames = self._run_without_culprits(batch, numbers, inputs)
        if self._changes_logits:
            self._step = batch, numbers, frames
        else:
            self._send(frames)
        return hidden

    def _logits(self, *args: Any, **kwargs: Any) -> torch.Tensor | None:
        """They have a row for each of the step's requests, on the ranks that sample."""
        logits, step, self._step = self._plain_logits(*args, **kwargs), self._step, None
        if step is None or logits is None:
            return logits
        batch, numbers, frames = step
        order = [int(name.partition("-")[0]) for name in self.model_runner.input_batch.req_ids]

        def process(slots: list[int]) -> None:
            rows = [order.index(slot) for slot in slots]
            logits[rows] = self._hooks.logits(logits[rows].float(), _only(batch, slots)).to(logits)

        alive, failures = [slot for slot in batch.slots if slot not in self._failed], []
        try:
            process(alive)
        except BaseException:
            for slot in alive:
                try:
                    process([slot])
                except BaseException as error:
                    self._failed.add(slot)
                    failures.append(frame(numbers[slot], as_failure(error)))
        self._send(failures + frames)  # A failure first, so that no token gets past it.
        return logits

    def _send(self, frames: list[bytes]) -> None:
        if self._channel:
            self._channel.sendall(b"".join(frames))

    def _run(
        self, batch: Batch, numbers: dict[int, int], inputs: dict[str, Any]
    ) -> tuple[torch.Tensor, list[bytes]]:
        batch = replace(batch, embeds=batch.embeds.clone())
        hidden = self._plain_forward(**inputs | self._hooks.before(batch))
        hidden, outputs = self._hooks.after(hidden, batch)
        return hidden, [frame(numbers[s], out) for s, out in zip(batch.slots, outputs, strict=True)]

    def _run_without_culprits(
        self, batch: Batch, numbers: dict[int, int], inputs: dict[str, Any]
    ) -> tuple[torch.Tensor, list[bytes]]:
        """Tries each slot's hooks alone. The last pass overwrites what the others cached."""
        errors: dict[int, MeshError] = {}
        for slot in batch.slots:
            try:
                self._run(_only(batch, [slot]), numbers, inputs)
            except BaseException as error:
                errors[slot] = as_failure(error)
        hidden = torch.zeros_like(batch.embeds)
        frames: list[bytes] = []
        if others := [slot for slot in batch.slots if slot not in errors]:
            try:
                hidden, frames = self._run(_only(batch, others), numbers, inputs)
            except BaseException as error:
                errors |= dict.fromkeys(others, as_failure(error))
        self._failed.update(errors)
        return hidden, frames + [frame(numbers[slot], error) for slot, error in errors.items()]

    def _batch(self, inputs: dict[str, Any]) -> tuple[Batch, dict[int, int]]:
        """The step as hooks see it, and the number of each slot's request."""
        embeds = inputs.get("inputs_embeds")
        if embeds is None:
            embeds = self.get_model().embed_input_ids(inputs["input_ids"])
        batch, numbers, row = Batch([], [], [], [], embeds), {}, 0
        for name in self.model_runner.input_batch.req_ids if self._scheduled else ():
            slot, number = map(int, name.split("-")[:2])
            count, state = self._scheduled[name], self.model_runner.requests[name]
            if slot in self._hooks.slots and slot not in self._failed:
                numbers[slot] = number
                batch.slots.append(slot)
                batch.rows.append(slice(row, row + count))
                start = state.num_computed_tokens
                batch.positions.append(range(start, start + count))
                batch.last_ids.append(
                    state.output_token_ids[-1] if state.output_token_ids else None
                )
            row += count
        return batch, numbers


def _only(batch: Batch, slots: list[int]) -> Batch:
    kept = [batch.slots.index(slot) for slot in slots]
    return Batch(
        slots,
        [batch.rows[index] for index in kept],
        [batch.positions[index] for index in kept],
        [batch.last_ids[index] for index in kept],
        batch.embeds,
    )


class _KeepCause(logging.Handler):
    """Saves why vLLM could not start, which it only logs. The folder is gone once it has."""

    def __init__(self, file: Path) -> None:
        super().__init__(logging.ERROR)
        self._file = file

    def emit(self, record: logging.LogRecord) -> None:
        if error := record.exc_info and record.exc_info[1]:
            with suppress(OSError), self._file.open("x") as file:
                named = f"{type(error).__name__}: {error}"
                file.write(error.message if isinstance(error, MeshError) else named)
