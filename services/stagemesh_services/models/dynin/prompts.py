"""The vocabulary, and each task's sequence exactly as the model was trained on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from stagemesh import invalid
from stagemesh_services.kit import render, tokenize
from stagemesh_services.models.dynin.config import Config

IMAGE_CODES = 8192
SPEECH_UNITS = 4096

# The tokenizer need not know how these are spelled.
SOI, EOI, T2I, MMU, PAD, I2I = 126084, 126085, 126088, 126089, 126093, 126095
S2T, SOA, EOA, T2S, V2T = 126096, 126097, 126098, 126099, 126100

TRANSCRIBE = "Transcribe the given audio."
_SPEAK = "Convert the given text into spoken audio."
_IMAGE_TEXT_SLOTS = 129
_SPEECH_TEXT_SLOTS = 1025
_END_OF_TURN = "<|eot_id|>"
_TEMPLATE = (
    "{% for each in messages %}"
    "<|start_header_id|>{{ each.role }}<|end_header_id|>\n{{ each.content }}<|eot_id|>"
    "{% endfor %}"
    "<|start_header_id|>assistant<|end_header_id|>{{ '\\n' }}"  # Jinja drops a bare last newline.
)

Messages = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Prompt:
    """A whole sequence, with masks in its `slots`. Attention does not see its `padding`."""

    ids: list[int]
    slots: range
    padding: range = range(0)
    cut: bool = False  # whether its text was too long, and lost its end

    @property
    def tokens(self) -> int:
        return len(self.ids) - len(self.slots) - len(self.padding)


class Vocabulary:
    def __init__(self, folder: Path, config: Config) -> None:
        if not (folder / "tokenizer.json").is_file():
            raise invalid(f"{folder} has no tokenizer.json")
        # AutoTokenizer would want the checkpoint's code.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, fix_mistral_regex=False)
        self.tokenizer = tokenizer
        self.bos, self.eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        if self.bos is None or self.eos is None:
            raise invalid(f"the tokenizer of {folder} does not name its bos_token and eos_token")
        self.mask, self.context = config.mask_id, config.context
        # The codes follow the tokenizer's last id. `llm_vocab_size` looks right, and is not.
        self.text = range(len(tokenizer))
        self.image = range(self.text.stop, self.text.stop + IMAGE_CODES)
        self.speech = range(self.image.stop, self.image.stop + SPEECH_UNITS)
        if (needed := max(self.speech.stop, self.mask + 1)) > config.vocab_size:
            raise invalid(f"{folder} needs {needed} embeddings, but has {config.vocab_size}")
        names = tokenizer.get_vocab()
        self.text_ends = frozenset({self.eos, names.get(_END_OF_TURN, self.eos)})

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def question(self, task: str, messages: Messages, codes: Sequence[int] = ()) -> list[int]:
        """What comes before the masks of a task that answers in text."""
        # The authors trim these messages, and not the text to draw or to speak.
        trimmed = [{"role": each["role"], "content": each["content"].strip()} for each in messages]
        chat = render(self.tokenizer, trimmed, self.context, _TEMPLATE)
        if task == "t2t":
            return [self.bos, *chat]
        if task == "s2t":
            return [S2T, SOA, *(self.speech[unit] for unit in codes), EOA, *chat]
        return [MMU if task == "i2t" else V2T, *self._picture(codes), self.bos, *chat]

    def answer(self, question: list[int], slots: int) -> Prompt:
        return Prompt(question + [self.mask] * slots, range(len(question), len(question) + slots))

    def drawing(self, text: str, slots: int, source: Sequence[int] | None = None) -> Prompt:
        words = [self.bos, *tokenize(self.tokenizer, text, self.context), self.eos]
        if source is None:
            return self._padded([], [T2I, *words], _IMAGE_TEXT_SLOTS, SOI, slots, [EOI])
        before = [I2I, *self._picture(source)]
        return self._padded(before, words, _IMAGE_TEXT_SLOTS, SOI, slots, [EOI])

    def speaking(self, text: str, slots: int) -> Prompt:
        message = {"role": "user", "content": f"{_SPEAK}\n{text}"}
        chat = render(self.tokenizer, [message], self.context, _TEMPLATE)
        words = [T2S, self.bos, *chat, self.eos]
        return self._padded([], words, _SPEECH_TEXT_SLOTS, SOA, slots, [])

    def _padded(
        self,
        before: list[int],
        words: list[int],
        room: int,
        opener: int,
        slots: int,
        after: list[int],
    ) -> Prompt:
        if cut := len(words) > room:
            words = [*words[: room - 1], self.eos]
        padding = range(len(before), len(before) + room - len(words))
        head = [*before, *[PAD] * len(padding), *words, opener]
        ids = [*head, *[self.mask] * slots, *after]
        return Prompt(ids, range(len(head), len(head) + slots), padding, cut)

    def _picture(self, codes: Sequence[int]) -> list[int]:
        return [SOI, *(self.image[code] for code in codes), EOI]


def checked_codes(what: str, codes: list[Any], size: int) -> list[int]:
    for code in codes:
        if type(code) is not int or not 0 <= code < size:
            raise invalid(f"{what} must be integers from 0 to {size - 1}, got {code!r:.80}")
    return codes
