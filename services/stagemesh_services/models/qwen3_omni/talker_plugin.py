"""The talker's step: it reads the last frame's codes, and the reply's next token."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch

from stagemesh import Chunk
from stagemesh.plugin import Batch, PluginRequest, Sharing
from stagemesh_services.kit import CodePredictor, FramePlugin

# The end of the vocabulary, of which the talker may say only the end code.
_CONTROL_CODES = 1024
# Of the predictor. transformers fixes these too.
TOP_K, TOP_P = 50, 0.8


@dataclass
class _Reply:
    # The thinker's embeddings of the marks for "no more text" and "the text ends here".
    pad: torch.Tensor
    end: torch.Tensor
    prompt_length: int
    text: list[torch.Tensor] = field(default_factory=list)
    has_ended: bool = False


class TalkerPlugin(FramePlugin):
    """Adds the reply to each frame. `talker` is transformers' module, `model` its layers."""

    def __init__(self, model: Any, talker: Any) -> None:
        config = talker.config
        super().__init__(model, config.num_code_groups, config.thinker_hidden_size)
        self._project, self._end_code = talker.text_projection, config.codec_eos_token_id
        self._predictor = CodePredictor(talker.code_predictor, TOP_K, TOP_P)
        self._dtype = model.dtype
        codes = torch.arange(config.text_config.vocab_size, device=model.device)
        self._unsayable = (codes >= len(codes) - _CONTROL_CODES) & (codes != self._end_code)
        tables = [model.get_input_embeddings(), *talker.code_predictor.model.codec_embedding]
        self._table = torch.cat([each.weight for each in tables])
        starts = accumulate((len(each.weight) for each in tables[:-1]), initial=0)
        self._table_starts = torch.tensor(list(starts), device=model.device)
        self._replies: dict[int, _Reply] = {}

    def on_add_request(self, slot: int, request: PluginRequest) -> None:
        pad, _, end = request.data["marks"].to("cpu", self._dtype, copy=True)
        super().on_add_request(slot, request)
        self._replies[slot] = _Reply(pad, end, len(request.data["prompt"].ids))

    def on_remove_request(self, slot: int) -> None:
        super().on_remove_request(slot)
        del self._replies[slot]

    def sharing(self, slot: int) -> Sharing:
        # A frame is more than the code that was sampled for it.
        return Sharing(length=self._replies[slot].prompt_length)

    def on_input(self, slot: int, chunk: Chunk) -> None:
        reply = self._replies[slot]
        if chunk.embeds is not None:
            reply.text += chunk.embeds.to("cpu", self._dtype, copy=True).unbind()
        if chunk.segment_end:
            reply.text.append(reply.end)
            reply.has_ended = True

    def ready(self, slot: int) -> bool:
        reply = self._replies[slot]
        return reply.has_ended or self.frames_made(slot) <= len(reply.text)

    def extra(self, slot: int, frame: int) -> torch.Tensor:
        reply = self._replies[slot]
        return reply.text[frame] if frame < len(reply.text) else reply.pad

    def complete(
        self, hidden: torch.Tensor, first: torch.Tensor, draws: torch.Tensor
    ) -> torch.Tensor:
        # Only `ignore_eos` goes on after the end code, which has no sound of its own.
        first = first.masked_fill(first == self._end_code, 0)
        rest = self._predictor(hidden, self.model.get_input_embeddings()(first), draws)
        return torch.cat([first[:, None], rest], dim=1)

    def embed(self, frames: torch.Tensor, *extra: torch.Tensor) -> torch.Tensor:
        rows = self._table[frames + self._table_starts]
        return rows.sum(dim=1) + self._project(*extra)

    def process_logits(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return logits.masked_fill_(self._unsayable, -torch.inf)
