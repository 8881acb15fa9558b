"""The talker as a plugin: each step reads the last frame's codes and the reply's next token.

It uses nothing that a plugin of your own could not: stagemesh's exports, torch, and two files here
that import only torch.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from stagemesh import Chunk, ModelPlugin

from .graphs import Graphs
from .predictor import Predictor

_GRAPH_BATCHES = (1, 4, 16, 64, 256)


@dataclass
class _Speech:
    prompt: torch.Tensor
    # Three rotary positions for each of the user's rows. Later rows are `shift` from their index.
    positions: list[list[int]]
    shift: int
    # The thinker's embeddings of the marks for "no more text" and "the text ends here".
    pad: torch.Tensor
    end: torch.Tensor
    random: torch.Generator | None
    text: list[torch.Tensor] = field(default_factory=list)
    text_ended: bool = False
    # Every row after the prompt, since a sequence that loses its cache runs them again.
    steps: list[torch.Tensor] = field(default_factory=list)
    frame: torch.Tensor | None = None
    hidden: torch.Tensor | None = None

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.steps)

    def rows(self, at: range) -> list[torch.Tensor]:
        first, last = (max(0, each - len(self.prompt)) for each in (at.start, at.stop))
        return [self.prompt[at.start : at.stop], *self.steps[first:last]]

    def position(self, at: int) -> list[int]:
        return self.positions[at] if at < len(self.positions) else [at + self.shift] * 3

    def next_text(self) -> torch.Tensor:
        return self.text[len(self.steps)] if len(self.steps) < len(self.text) else self.pad

    def draws(self, count: int) -> torch.Tensor:
        return torch.rand(count, generator=self.random) if self.random else torch.zeros(count)


class TalkerPlugin(ModelPlugin):
    """`model.whole` is transformers' talker. A request is one reply."""

    def __init__(self, model: Any, args: dict[str, Any]) -> None:
        super().__init__(model, args)
        self._talker = talker = model.whole
        self._device, self._dtype, self._config = model.device, model.dtype, talker.config
        for part in (talker.text_projection, talker.hidden_projection, talker.code_predictor):
            part.to(self._device).requires_grad_(False)
        self._embed = model.get_input_embeddings()
        self._predictor = Predictor(talker.code_predictor)
        self._next_rows = Graphs(self._predict, self._device)
        self._speeches: dict[int, _Speech] = {}

    def dummy_run(self, num_tokens: int) -> dict[str, Any]:
        config = self._config
        self._next_rows.capture(
            (
                torch.zeros(size, config.text_config.hidden_size, dtype=self._dtype),
                torch.zeros(size, dtype=torch.long),
                torch.zeros(size, config.thinker_hidden_size, dtype=self._dtype),
                torch.zeros(size, config.num_code_groups - 1),
            )
            for size in _GRAPH_BATCHES
        )
        return {"position_ids": torch.zeros(3, 1, 1, dtype=torch.long, device=self._device)}

    def on_add_request(self, slot: int, request: Any) -> None:
        data, params = request.data, request.params
        random = None
        if params["temperature"] > 0:
            random = torch.Generator()
            random.manual_seed(random.seed() if params["seed"] is None else params["seed"])
        pad, _, end = data["marks"].to("cpu", self._dtype, copy=True)
        positions = data["positions"].tolist()
        shift = max(map(max, positions), default=-1) + 1 - len(positions)
        prompt = torch.cat([self._user_rows(data), self._opening_rows(data, params["voice"])])
        self._speeches[slot] = _Speech(prompt, positions, shift, pad, end, random)

    def on_remove_request(self, slot: int) -> None:
        del self._speeches[slot]

    def on_input(self, slot: int, chunk: Chunk) -> None:
        speech = self._speeches[slot]
        if "text" in chunk.data:
            speech.text += chunk.data["text"].to("cpu", self._dtype, copy=True).unbind()
        if chunk.segment_end:
            speech.text.append(speech.end)
            speech.text_ended = True

    def ready(self, slot: int) -> bool:
        speech = self._speeches[slot]
        return speech.hidden is None or speech.text_ended or len(speech.steps) < len(speech.text)

    def prepare_extra_inputs(self, batch: Any) -> dict[str, Any]:
        speeches = [self._speeches[slot] for slot in batch.slots]
        pieces = list(zip(speeches, batch.positions, strict=True))
        due = [index for index, (speech, at) in enumerate(pieces) if at.stop > speech.length]
        if due:
            self._add_frames([speeches[i] for i in due], [batch.last_ids[i] for i in due])
        positions = torch.tensor([speech.position(each) for speech, at in pieces for each in at])
        return {
            "inputs_embeds": torch.cat([row for speech, at in pieces for row in speech.rows(at)]),
            "position_ids": positions.T[:, None].contiguous().to(self._device, non_blocking=True),
        }

    def postprocess(self, hidden: Any, multimodal_outputs: Any, batch: Any) -> tuple[Any, Any]:
        for slot, rows, at in zip(batch.slots, batch.rows, batch.positions, strict=True):
            speech = self._speeches[slot]
            if at.stop == speech.length:
                speech.hidden = hidden[rows.stop - 1].clone()
                if speech.frame is not None:
                    multimodal_outputs[slot]["codes"] = speech.frame
        return hidden, multimodal_outputs

    def _add_frames(self, speeches: list[_Speech], first_codes: list[int]) -> None:
        # Only `ignore_eos` lets the end code get here, and it has no sound of its own.
        codes = [0 if code == self._config.codec_eos_token_id else code for code in first_codes]
        frames, rows = self._next_rows(
            torch.stack([speech.hidden for speech in speeches if speech.hidden is not None]),
            torch.tensor(codes),
            torch.stack([speech.next_text() for speech in speeches]),
            torch.stack([speech.draws(self._config.num_code_groups - 1) for speech in speeches]),
        )
        frames, rows = frames[: len(speeches)].clone(), rows[: len(speeches)].clone()
        for speech, frame, row in zip(speeches, frames.split(1), rows.split(1), strict=True):
            speech.frame = frame
            speech.steps.append(row)

    def _predict(
        self, hidden: torch.Tensor, first: torch.Tensor, text: torch.Tensor, draws: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        rest, embeddings = self._predictor(hidden, self._embed(first), draws)
        frames = torch.cat([first[:, None], rest], dim=1)
        return frames, embeddings + self._talker.text_projection(text)

    def _user_rows(self, data: dict[str, Any]) -> torch.Tensor:
        text = self._talker.text_projection(self._here(data["user_text"]))
        if not len(data["user_media"]):
            return text
        media = self._talker.hidden_projection(self._here(data["user_media"]))
        return torch.cat([text, media])[data["is_media"].argsort(stable=True).argsort()]

    def _opening_rows(self, data: dict[str, Any], voice: str) -> torch.Tensor:
        """The reply's three header tokens, then six rows that each add a control code."""
        config, opening = self._config, self._here(data["opening"])
        pad, start, _ = self._here(data["marks"]).split(1)
        rows = self._talker.text_projection(
            torch.cat([opening[:3], pad, pad, pad, pad, start, opening[3:]])
        )
        codes = [
            config.codec_nothink_id,
            config.codec_think_bos_id,
            config.codec_think_eos_id,
            config.speaker_id[voice.lower()],
            config.codec_pad_id,
            config.codec_bos_id,
        ]
        rows[3:] += self._embed(torch.tensor(codes).to(self._device, non_blocking=True))
        return rows

    def _here(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.to(self._device, self._dtype, non_blocking=True)
