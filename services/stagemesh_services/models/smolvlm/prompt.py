"""From messages with pictures to token ids and tiles."""

from __future__ import annotations

from typing import Any

import torch

from stagemesh import Image, MeshError, invalid
from stagemesh_services.kit import decode_image, render

Message = dict[str, Any]
# The ids that stand for a picture, and a tile for each run of the image token.
Expanded = tuple[list[int], list[torch.Tensor]]


def pieces_of(
    processor: Any, messages: list[Message], is_first: bool, context: int
) -> list[int | Image]:
    """The ids and pictures of the messages between two answers."""
    tokenizer, marks = processor.tokenizer, {processor.image_token_id: Image}
    messages = messages if is_first else [{"role": "assistant", "content": ""}, *messages]
    pieces = render(tokenizer, messages, context, processor.chat_template, marks)
    if not is_first:  # The language stage closes its own answer, however that ended.
        end = tokenizer.convert_tokens_to_ids(processor.end_of_utterance_token)
        pieces = pieces[pieces.index(end) + 1 :]
    images = sum(isinstance(piece, Image) for piece in pieces)
    check_length(len(pieces) + images * (processor.image_seq_len - 1), context, images > 0)
    return pieces


def expand(processor: Any, number: int, image: Image, split: bool | None) -> Expanded:
    try:
        picture = decode_image(image)
    except MeshError as error:
        raise invalid(f"image {number}: {error.message}", error.param) from error
    expanded = processor(
        text=processor.image_token,
        images=[picture],
        add_special_tokens=False,
        return_tensors="pt",
        **({} if split is None else {"do_image_splitting": split}),
    )
    return expanded["input_ids"][0].tolist(), list(expanded["pixel_values"][0])


def check_length(tokens: int, context: int, has_images: bool) -> None:
    if tokens >= context:
        size = f"at least {tokens}" if has_images else tokens
        hint = "; an image takes fewer with split_images off" * has_images
        raise invalid(f"the prompt has {size} tokens, but the context holds {context}{hint}")
