"""The talker's prompt. Each row is a text token's embedding, plus those of some codes."""

from __future__ import annotations

import asyncio
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import embedding

from stagemesh import invalid
from stagemesh_services.kit import Prompt, graphed, tokenize

_BUCKETS = (64, 256, 1024)
NO_CODE = -1


class Voice(NamedTuple):
    """All that a request's turns have in common."""

    language: str
    instructions: list[int]
    # A preset's name, or a recording's speaker vector.
    speaker: str | torch.Tensor | None
    # A recording that the talker is to continue: its words, and its frames.
    words: list[int]
    frames: NDArray[np.int64]


class Rows:
    """Embeds text tokens, `[n]`, with codes, `[n, groups]`, of which any may be `NO_CODE`."""

    def __init__(self, talker: Any) -> None:
        tables = [talker.model.codec_embedding, *talker.code_predictor.model.codec_embedding]
        weights = [each.weight for each in tables]
        self.groups, self._talker = len(tables), talker
        self._table = torch.cat([*weights, torch.zeros_like(weights[0][:1])])
        starts = list(accumulate(map(len, weights[:-1]), initial=0))
        self._starts = torch.tensor(starts, device=self._table.device)

    def __call__(self, tokens: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        places = (codes + self._starts).masked_fill_(codes == NO_CODE, len(self._table) - 1)
        text = self._talker.text_projection(self._talker.model.text_embedding(tokens))
        return text + embedding(places, self._table).sum(dim=1)


class Prompts:
    def __init__(self, config: dict[str, Any], tokenizer: Any, rows: Rows, device: str) -> None:
        self._config, self._codec, self._groups = config, config["talker_config"], rows.groups
        self._is_on_gpu = device != "cpu"
        self._role = [config["im_start_token_id"], *tokenize(tokenizer, "assistant\n")]
        self._close = [config["im_end_token_id"], *tokenize(tokenizer, "\n")]
        self._user = [config["im_start_token_id"], *tokenize(tokenizer, "user\n")]
        if len(self._role) != 3:
            raise invalid("the checkpoint's tokenizer is not Qwen's")

        def embed(table: torch.Tensor) -> torch.Tensor:
            return rows(table[:, 0], table[:, 1:])

        examples = [(torch.zeros(size, 1 + rows.groups, dtype=torch.long),) for size in _BUCKETS]
        self._embed = graphed(embed, device, examples)

    @staticmethod
    def tokens_to_start(voice: Voice) -> int:
        """In the streaming layout, text runs beside the recording's frames, and one row more."""
        return max(1, 1 + len(voice.frames) - len(voice.words))

    async def __call__(self, voice: Voice, ids: list[int], is_whole: bool, streams: bool) -> Prompt:
        """Its data has the tokens that are left to go with the frames, as `unread`."""
        pad, codec = self._config["tts_pad_token_id"], self._codec
        text = [*voice.words, *ids, *[self._config["tts_eos_token_id"]] * is_whole]
        tokens, firsts = self._header(voice)
        speaker_row, count = len(tokens) - 2, 1 + len(voice.frames)
        if not streams:
            tokens, firsts, text = tokens + text, firsts + [codec["codec_pad_id"]] * len(text), []
        tokens += text[:count] + [pad] * (count - len(text))
        table = np.full((len(tokens), 1 + self._groups), NO_CODE)
        table[:, 0], table[: len(firsts) + 1, 1] = tokens, [*firsts, codec["codec_bos_id"]]
        table[len(firsts) + 1 :, 1:] = voice.frames
        keys = [row.tobytes() for row in table]
        if self._is_on_gpu:
            # On the engine's stream, so nothing waits for it: a wait would lose the GPU to others.
            rows = self._embed(torch.from_numpy(table).pin_memory())
        else:
            rows = await asyncio.to_thread(self._embed, torch.from_numpy(table))
        rows = rows[: len(table)].clone()  # The next call writes over them.
        if isinstance(vector := voice.speaker, torch.Tensor):
            keys[speaker_row] += vector.numpy().tobytes()
            vector = vector.pin_memory() if self._is_on_gpu else vector
            with torch.inference_mode():
                rows[speaker_row] += vector.to(rows.device, non_blocking=True)
        data = {"unread": text[count:], "is_whole": is_whole}
        return Prompt.of([rows], keys=keys, data=data)

    def _header(self, voice: Voice) -> tuple[list[int], list[int]]:
        """Its tokens, and the first code of each. The speaker's row is the last but one."""
        codec, language = self._codec, voice.language
        speaker = [] if voice.speaker is None else [NO_CODE]
        if isinstance(voice.speaker, str):
            speaker = [codec["spk_id"][voice.speaker]]
            if language in ("auto", "chinese"):
                language = (codec.get("spk_is_dialect") or {}).get(voice.speaker) or language
        named = [] if language == "auto" else [codec["codec_language_id"][language]]
        codes = [codec["codec_think_id" if named else "codec_nothink_id"]]
        codes += [codec["codec_think_bos_id"], *named, codec["codec_think_eos_id"]]
        codes += [*speaker, codec["codec_pad_id"]]
        asked = [*self._user, *voice.instructions, *self._close] if voice.instructions else []
        plain, pads = asked + self._role, [self._config["tts_pad_token_id"]] * (len(codes) - 1)
        return [*plain, *pads, self._config["tts_bos_token_id"]], [NO_CODE] * len(plain) + codes
