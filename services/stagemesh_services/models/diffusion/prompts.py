"""Makes a pipeline read a prompt whole, and as text.

A pipeline calls its tokenizers itself, so they are changed in place.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from grpc import StatusCode
from tokenizers import pre_tokenizers
from transformers import PreTrainedTokenizerBase

from stagemesh import MeshError, invalid

# A Unicode noncharacter. Inside the spelling of a control token, it hides that from the tokenizer.
_BREAK = "\ufdd0"
_BRACKETED = re.compile(r"([<\[]\W*)(\w.*[>\]])")


class Prompts:
    def __init__(self, pipeline: Any) -> None:
        parts = (getattr(each, "tokenizer", each) for each in pipeline.components.values())
        tokenizers = [each for each in parts if isinstance(each, PreTrainedTokenizerBase)]
        spellings = {each for tokenizer in tokenizers for each in _control_tokens(tokenizer)}
        halves = filter(None, map(_BRACKETED.fullmatch, spellings))
        openings = [f"{re.escape(each[1])}(?={re.escape(each[2])})" for each in halves]
        self._openings = re.compile("|".join(openings) or "(?!)", re.IGNORECASE)
        self._can_hide = all(hasattr(each, "backend_tokenizer") for each in tokenizers)
        # Beside T5, CLIP gets only a prompt's start by design.
        longest = max((each.model_max_length for each in tokenizers), default=0)
        for tokenizer in tokenizers:
            if self._can_hide:
                _drop_breaks(tokenizer.backend_tokenizer)
            if tokenizer.model_max_length == longest:
                _refuse_to_truncate(tokenizer)

    def spells_control(self, text: str) -> bool:
        return self._openings.search(text) is not None

    def as_text(self, text: str) -> str:
        if not self._can_hide and self.spells_control(text):
            raise invalid("a prompt spells a control token, which this model would obey", "text")
        return self._openings.sub(rf"\g<0>{_BREAK}", text)


class TooLongError(MeshError):
    def __init__(self, text: str, tokens: int, most: int) -> None:
        cause = f"the prompt comes to {tokens} tokens, and this model reads {most}"
        super().__init__(StatusCode.INVALID_ARGUMENT, cause, param="text")
        self.text = text

    def as_negative(self) -> MeshError:
        return invalid(self.message.replace("the prompt", "'negative_prompt'"), "negative_prompt")


def _control_tokens(tokenizer: Any) -> Iterator[str]:
    """Other added tokens are words, such as those of a textual inversion."""
    template = str(tokenizer.chat_template)
    for token in tokenizer.added_tokens_decoder.values():
        if token.special or token.content.startswith("<|") or token.content in template:
            yield token.content


def _drop_breaks(backend: Any) -> None:
    """By a cut, since a vocabulary such as T5's would find the spelling again in a whole word."""
    steps = [pre_tokenizers.Split(_BREAK, "removed"), backend.pre_tokenizer]
    backend.pre_tokenizer = pre_tokenizers.Sequence([each for each in steps if each is not None])


def _refuse_to_truncate(tokenizer: Any) -> None:
    kind = type(tokenizer)

    def call(self: Any, text: Any = None, *more: Any, **options: Any) -> Any:
        if options.get("truncation"):
            most = options.get("max_length") or self.model_max_length
            framed = options.get("add_special_tokens", True)
            for each in [text] if isinstance(text, str) else text:
                ids = self.encode(each, add_special_tokens=framed, verbose=False)
                if len(ids) > most:
                    raise TooLongError(each, len(ids), most)
        return kind.__call__(self, text, *more, **options)

    tokenizer.__class__ = type(kind.__name__, (kind,), {"__call__": call})
