"""From a turn's pictures, text and messages to token ids and tiles."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from stagemesh import Chunk, Image, MeshError
from stagemesh.errors import invalid
from stagemesh_services.media.images import decode_image

Message = dict[str, Any]


@dataclass
class Turn:
    is_first: bool = True
    images: list[Image] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    characters: int = 0


class Prompter:
    def __init__(self, processor: Any, context_length: int) -> None:
        self._processor = processor
        self._context_length = context_length
        self._longest_token = max(map(len, processor.tokenizer.get_vocab()))

    def add(self, turn: Turn, chunk: Chunk) -> None:
        """Refuses a turn that cannot fit at once, without collecting or decoding it."""
        if chunk.audio or chunk.embeds is not None or (chunk.token_ids and not chunk.text):
            raise invalid("this stage takes images, text and messages; not audio, ids or embeds")
        if chunk.messages and not turn.is_first:
            raise invalid("only the first turn can have messages; start a new request with them")
        turn.images += [chunk.image] if chunk.image else []
        turn.texts += [chunk.text] if chunk.text else []
        turn.messages += chunk.messages
        turn.characters += len(chunk.text) + sum(len(each["content"]) for each in chunk.messages)
        least = len(turn.images) * self._processor.image_seq_len
        self._check_length(least + turn.characters // self._longest_token, "at least ")

    def after_interruption(self, turn: Turn) -> Turn:
        """Keeps the context that a turn set, without its question and its pictures."""
        mark = self._processor.image_token
        messages = [each | {"content": each["content"].replace(mark, "")} for each in turn.messages]
        while messages and messages[-1]["role"] == "user":
            messages.pop()
        characters = sum(len(each["content"]) for each in messages)
        return Turn(turn.is_first, messages=messages, characters=characters)

    def encode(self, turn: Turn, split: bool | None) -> tuple[list[int], list[torch.Tensor]]:
        """The ids, and a tile for each run of the image token in them."""
        ids: list[int] = []
        tiles: list[torch.Tensor] = []
        images = enumerate(turn.images, 1)
        tokenizer = self._processor.tokenizer
        for token in tokenizer.encode(self._render(turn), add_special_tokens=False, verbose=False):
            if token != self._processor.image_token_id:
                ids.append(token)
                continue
            # One at a time, so that only one is ever in memory at its full size.
            expanded = self._expand(*next(images), split)
            ids += expanded["input_ids"][0].tolist()
            tiles += expanded["pixel_values"][0]
            self._check_length(len(ids), "at least ")
        self._check_length(len(ids))
        return ids, tiles

    def _expand(self, number: int, image: Image, split: bool | None) -> Any:
        try:
            picture = decode_image(image)
        except MeshError as error:
            raise invalid(f"image {number}: {error.message}") from error
        return self._processor(
            text=self._processor.image_token,
            images=[picture],
            add_special_tokens=False,
            return_tensors="pt",
            **({} if split is None else {"do_image_splitting": split}),
        )

    def _render(self, turn: Turn) -> str:
        messages, mark = list(map(dict, turn.messages)), self._processor.image_token
        if turn.texts or not messages or messages[-1]["role"] != "user":
            messages.append({"role": "user", "content": "".join(turn.texts)})
        if not any(mark in message["content"] for message in messages):
            messages[-1]["content"] = mark * len(turn.images) + messages[-1]["content"]
        messages = [each | {"content": _parts(each["content"], mark)} for each in messages]
        if not turn.is_first:
            messages = [{"role": "assistant", "content": _parts("", mark)}, *messages]
        try:
            text = self._processor.apply_chat_template(messages, add_generation_prompt=True)
        except Exception as error:  # a template may raise anything
            raise invalid(f"the model's chat template refused the messages: {error}") from error
        if (marks := text.count(mark)) != len(turn.images):
            raise invalid(f"the prompt has {marks} {mark} marks for {len(turn.images)} images")
        # The language stage has the earlier turns, and closes its answer however that ended.
        return text if turn.is_first else text.partition(self._processor.end_of_utterance_token)[2]

    def _check_length(self, tokens: int, bound: str = "") -> None:
        if tokens >= self._context_length:
            raise invalid(
                f"the prompt has {bound}{tokens} tokens, but the context holds "
                f"{self._context_length}; an image takes fewer with split_images off"
            )


def _parts(content: str, mark: str) -> list[dict[str, str]]:
    parts = []
    for index, text in enumerate(content.split(mark)):
        parts += [{"type": "image"}] if index else []
        parts += [{"type": "text", "text": text}] if text or not content else []
    return parts
