"""From messages with pictures to token ids and tiles."""

from __future__ import annotations

from typing import Any

import torch

from stagemesh import Image, MeshError, invalid
from stagemesh_services.kit import decode_image, render

Message = dict[str, Any]


def encode(
    processor: Any, messages: list[Message], is_first: bool, split: bool | None, context: int
) -> tuple[list[int], list[torch.Tensor]]:
    """The ids of the messages between two answers, and a tile for each run of the image token."""
    tokenizer, marks = processor.tokenizer, {processor.image_token_id: Image}
    messages = messages if is_first else [{"role": "assistant", "content": ""}, *messages]
    pieces = render(tokenizer, messages, context, processor.chat_template, marks)
    if not is_first:  # The language stage closes its own answer, however that ended.
        end = tokenizer.convert_tokens_to_ids(processor.end_of_utterance_token)
        pieces = pieces[pieces.index(end) + 1 :]
    images = sum(isinstance(piece, Image) for piece in pieces)
    _check_length(len(pieces) + images * (processor.image_seq_len - 1), context, images > 0)
    ids: list[int] = []
    tiles: list[torch.Tensor] = []
    number = 0
    for piece in pieces:
        if isinstance(piece, Image):
            # One at a time, so that only one is ever in memory at its full size.
            expanded = _expand(processor, number := number + 1, piece, split)
            ids += expanded["input_ids"][0].tolist()
            tiles += expanded["pixel_values"][0]
            _check_length(len(ids), context, True)
        else:
            ids.append(piece)
    return ids, tiles


def _expand(processor: Any, number: int, image: Image, split: bool | None) -> Any:
    try:
        picture = decode_image(image)
    except MeshError as error:
        raise invalid(f"image {number}: {error.message}", error.param) from error
    return processor(
        text=processor.image_token,
        images=[picture],
        add_special_tokens=False,
        return_tensors="pt",
        **({} if split is None else {"do_image_splitting": split}),
    )


def _check_length(tokens: int, context: int, has_images: bool) -> None:
    if tokens >= context:
        size = f"at least {tokens}" if has_images else tokens
        hint = "; an image takes fewer with split_images off" * has_images
        raise invalid(f"the prompt has {size} tokens, but the context holds {context}{hint}")
