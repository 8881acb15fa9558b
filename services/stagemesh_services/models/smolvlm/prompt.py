"""From messages with pictures and clips to token ids and tiles."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import PIL.Image
import torch

from stagemesh import Image, MeshError, invalid
from stagemesh_services.kit import decode_image, render

Message = dict[str, Any]
# The ids that stand for a picture, and a tile for each run of the image token.
Expanded = tuple[list[int], list[torch.Tensor]]
# A copy stands for each of one clip's frames while the template runs.
FRAME = Image(b"", "frame")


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
    images = [piece for piece in pieces if isinstance(piece, Image)]
    check_length(len(pieces) + len(images) * (processor.image_seq_len - 1), context, images)
    return pieces


def expand(processor: Any, number: int, image: Image, split: bool | None) -> Expanded:
    with numbered("image", number):
        picture = decode_image(image)
    return tiled(processor, picture, **({} if split is None else {"do_image_splitting": split}))


def tiled(processor: Any, picture: PIL.Image.Image, **options: Any) -> Expanded:
    expanded = processor(
        text=processor.image_token,
        images=[picture],
        add_special_tokens=False,
        return_tensors="pt",
        **options,
    )
    return expanded["input_ids"][0].tolist(), list(expanded["pixel_values"][0])


@contextmanager
def numbered(kind: str, number: int) -> Iterator[None]:
    """Says which of a turn's pictures or clips is at fault."""
    try:
        yield
    except MeshError as error:
        if error.param != kind:
            raise
        raise invalid(f"{kind} {number}: {error.message}", kind) from error


def check_length(tokens: int, context: int, images: list[Image]) -> None:
    if tokens >= context:
        size = f"at least {tokens}" if images else tokens
        hint = "; an image takes fewer with split_images off" * any(i != FRAME for i in images)
        hint += "; a video takes fewer with a lower video_frames" * (FRAME in images)
        raise invalid(f"the prompt has {size} tokens, but the context holds {context}{hint}")
