"""A checkpoint's tokens: those that steer the decoder, and those that it may not write."""

from __future__ import annotations

import re

import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from stagemesh_services.kit import Checkpoint

_CAPTION = re.compile("\\[|\u266a".encode())
_BYTES = {letter: byte for byte, letter in bytes_to_unicode().items()}


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tokenizer = checkpoint.processor.tokenizer
        self.size = checkpoint.config.vocab_size
        self._config = config = checkpoint.generation_config
        # An English-only checkpoint was trained without language tokens, even if it lists them.
        multilingual = getattr(config, "is_multilingual", True)
        tokens = (multilingual and getattr(config, "lang_to_id", None)) or {}
        self._languages = {token.strip("<|>"): index for token, index in tokens.items()}
        self.languages = list(self._languages) or ["en"]
        self.start, self.end = config.decoder_start_token_id, self.tokenizer.eos_token_id
        self._no_timestamps, self.before_prompt = self.tokenizer.convert_tokens_to_ids(
            ["<|notimestamps|>", "<|startofprev|>"]
        )
        # What a guess reads: the token for no speech, and then each language's.
        self.telling = [self._no_timestamps - 1, *(list(self._languages.values()) or [0])]
        names = self.tokenizer.convert_ids_to_tokens(list(range(self.end)))
        self.spellings = [bytes(_BYTES[letter] for letter in name) for name in names]

    def task_tokens(self, language: str, task: str) -> list[int]:
        if not self._languages:
            return [self._no_timestamps]
        task = "transcribe" if language == "en" else task
        return [self._languages[language], self._config.task_to_id[task], self._no_timestamps]

    def bars(self) -> torch.Tensor:
        """What to add to the logits: in one row for any token, and in another for the first."""
        bars = torch.zeros(2, self.size)
        bars[:, self._config.suppress_tokens or []] = -torch.inf
        bars[:, self.end + 1 :] = -torch.inf
        # The checkpoint's list lets through some tokens that open a caption, as of "[MUSIC]".
        captions = [at for at, each in enumerate(self.spellings) if _CAPTION.search(each)]
        bars[:, captions] = -torch.inf
        bars[1, self._config.begin_suppress_tokens or []] = -torch.inf
        return bars
