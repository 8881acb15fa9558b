"""SmolVLM's reference for `stagemesh verify`: the model in one piece."""

from __future__ import annotations

from typing import Any

import numpy as np
import PIL.Image
from PIL import ImageDraw
from transformers import AutoModelForImageTextToText
from transformers.video_utils import VideoMetadata

from stagemesh import Chunk, invalid
from stagemesh_services.kit import ChatModel, Clip, decode_image, encode_png
from stagemesh_services.verify import Case, Reference, greedy_answer


def _inputs() -> list[Chunk]:
    picture = PIL.Image.new("RGB", (512, 128), "white")  # wide, so that it makes few tiles
    draw = ImageDraw.Draw(picture)
    draw.ellipse((60, 14, 160, 114), "red")
    draw.rectangle((340, 14, 440, 114), "blue")
    return [Chunk(image=encode_png(picture)), Chunk(text="Describe the shapes in this picture.")]


def watched(processor: Any, clip: Clip, most: int | None) -> dict[str, Any]:
    """The processor's arguments for the frames that it chooses itself."""
    facts = VideoMetadata(clip.count, clip.rate, duration=clip.seconds)
    facts.frames_indices = processor.video_processor.sample_frames(facts, most).tolist()
    frames = np.stack([np.asarray(each) for each in clip.frames(facts.frames_indices)])
    return {"videos": [[frames]], "video_metadata": [facts], "do_sample_frames": False}


def _run(case: Case, stage: str) -> dict[str, list[Chunk]]:
    encoder = case.sources[stage][0]
    if not (encoder in case.sources and case.is_fed_by(stage, encoder) and case.is_fed_by(encoder)):
        return {}
    if getattr(case.code(encoder), "reference", None) is not REFERENCE or not case.is_greedy(stage):
        return {}
    if not ChatModel.is_plain(case.params[stage]):
        return {}
    text = "".join(chunk.text for chunk in case.inputs)
    pictures = [decode_image(chunk.image) for chunk in case.inputs if chunk.image]
    checkpoint = case.checkpoint(stage)
    try:
        processor, device = checkpoint.processor, checkpoint.device
    except ImportError as error:
        cause = "transformers' SmolVLM2 processor needs `pip install num2words torchvision`"
        raise invalid(cause) from error
    # Here a penalty would also count the prompt's ids, which embeddings do not have.
    if processor.image_token in text or case.params[stage]["repetition_penalty"] not in (None, 1):
        return {}

    kinds = [kind for c in case.inputs for kind in ("image", "video") if getattr(c, kind)]
    clips = [Clip(chunk.video) for chunk in case.inputs if chunk.video]
    # transformers gives pictures and frames one name, so that it keeps only one of the two.
    if clips and (kinds != ["video"] or processor.video_token in text):
        return {}
    content = [*({"type": kind} for kind in kinds), {"type": "text", "text": text}]
    messages = [{"role": "user", "content": content}]
    split = case.params[encoder]["split_images"]
    inputs = processor(
        text=processor.apply_chat_template(messages, add_generation_prompt=True),
        images=pictures or None,
        add_special_tokens=False,
        return_tensors="pt",
        **({} if split is None else {"do_image_splitting": split}),
        **(watched(processor, clips[0], case.params[encoder]["video_frames"]) if clips else {}),
    )
    model = checkpoint.load(AutoModelForImageTextToText).to(device)
    answer = greedy_answer(model, processor.tokenizer, inputs.to(device), case.params[stage])
    return {stage: [answer]}


REFERENCE = Reference(
    "the whole model in transformers", _run, args={"dtype": "float32"}, inputs=_inputs
)
