"""The talker's step: it reads the last frame's codes, and the text's next token."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from stagemesh import Chunk
from stagemesh.plugin import Batch, PluginRequest, Sharing
from stagemesh_services.kit import CodePredictor, FramePlugin
from stagemesh_services.models.qwen3_tts.prompt import Rows
from stagemesh_services.models.qwen3_tts.settings import SAMPLING

# The end of the vocabulary, of which the talker may say only the end code.
_CONTROL_CODES = 1024
_FEWEST_FRAMES = 2


@dataclass(slots=True)
class _Text:
    prompt_length: int
    # One goes with each frame, and then padding does.
    tokens: list[int]
    is_whole: bool


class TalkerPlugin(FramePlugin):
    def __init__(
        self, model: Any, talker: Any, rows: Rows, config: dict[str, Any], sampling: dict[str, Any]
    ) -> None:
        super().__init__(model, rows.groups, 1, torch.long)
        self._rows, self._end_code = rows, config["talker_config"]["codec_eos_token_id"]
        self._end_token, self._pad_token = config["tts_eos_token_id"], config["tts_pad_token_id"]
        self._tokens = torch.arange(len(talker.model.text_embedding.weight))[:, None]
        self._pad = self._tokens[self._pad_token]
        codes = torch.arange(model.config.vocab_size, device=model.device)
        self._unsayable = (codes >= len(codes) - _CONTROL_CODES) & (codes != self._end_code)
        module = talker.code_predictor
        own = {name: sampling.get(f"subtalker_{name}", SAMPLING[name]) for name in SAMPLING}
        top_k = (own["top_k"] or len(codes)) if sampling.get("subtalker_dosample", True) else 1
        self._predictor = CodePredictor(
            module, top_k, own["top_p"], own["temperature"] or 1, module.small_to_mtp_projection
        )
        self._texts: dict[int, _Text] = {}

    def on_add_request(self, slot: int, request: PluginRequest) -> None:
        super().on_add_request(slot, request)
        data = request.data
        self._texts[slot] = _Text(len(data["prompt"].ids), list(data["unread"]), data["is_whole"])

    def on_remove_request(self, slot: int) -> None:
        super().on_remove_request(slot)
        del self._texts[slot]

    def sharing(self, slot: int) -> Sharing:
        # A frame is more than the code that was sampled for it.
        return Sharing(length=self._texts[slot].prompt_length)

    def on_input(self, slot: int, chunk: Chunk) -> None:
        text = self._texts[slot]
        text.tokens += chunk.token_ids
        if chunk.segment_end:
            text.tokens.append(self._end_token)
            text.is_whole = True

    def ready(self, slot: int) -> bool:
        text = self._texts[slot]
        return text.is_whole or self.frames_made(slot) <= len(text.tokens)

    def extra(self, slot: int, frame: int) -> torch.Tensor:
        tokens = self._texts[slot].tokens
        return self._tokens[tokens[frame]] if frame < len(tokens) else self._pad

    def complete(
        self, hidden: torch.Tensor, first: torch.Tensor, draws: torch.Tensor
    ) -> torch.Tensor:
        # Only `ignore_eos` goes on after the end code, which has no sound of its own.
        first = first.masked_fill(first == self._end_code, 0)
        rest = self._predictor(hidden, self.model.get_input_embeddings()(first), draws)
        return torch.cat([first[:, None], rest], dim=1)

    def embed(self, frames: torch.Tensor, *extra: torch.Tensor) -> torch.Tensor:
        return self._rows(extra[0][:, 0], frames)

    def process_logits(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        for row, slot in enumerate(batch.slots):
            if self.frames_made(slot) < _FEWEST_FRAMES:
                logits[row, self._end_code].fill_(-torch.inf)
        return logits.masked_fill_(self._unsayable, -torch.inf)
