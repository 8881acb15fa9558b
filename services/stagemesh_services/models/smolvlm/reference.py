"""SmolVLM's reference for `stagemesh verify`: the model in one piece."""

from __future__ import annotations

import PIL.Image
from PIL import ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from stagemesh import Chunk
from stagemesh.pipeline.importing import import_target
from stagemesh_services.media.images import decode_image, encode_png
from stagemesh_services.verify import Case, Reference
from stagemesh_services.verify.greedy import FLOAT32, dtype_of, generate, is_plain_greedy


def _inputs() -> list[Chunk]:
    picture = PIL.Image.new("RGB", (512, 128), "white")  # wide, so that it makes few tiles
    draw = ImageDraw.Draw(picture)
    draw.ellipse((60, 14, 160, 114), "red")
    draw.rectangle((340, 14, 440, 114), "blue")
    return [Chunk(image=encode_png(picture)), Chunk(text="Describe the shapes in this picture.")]


def _run(case: Case, stage: str) -> dict[str, list[Chunk]]:
    encoder = case.sources[stage][0]
    if not (encoder in case.sources and case.is_fed_by(stage, encoder) and case.is_fed_by(encoder)):
        return {}
    code = import_target(case.pipeline.stages[encoder].uses, case.pipeline.folder)
    if getattr(code, "reference", None) is not REFERENCE or not is_plain_greedy(case, stage):
        return {}
    text = "".join(chunk.text for chunk in case.inputs)
    pictures = [decode_image(chunk.image) for chunk in case.inputs if chunk.image]
    checkpoint, device, dtype = case.model(stage), case.devices[stage], dtype_of(case, stage)
    processor = AutoProcessor.from_pretrained(checkpoint, trust_remote_code=False)
    # Here a penalty would also count the prompt's ids, which embeddings do not have.
    if processor.image_token in text or case.params[stage]["repetition_penalty"] not in (None, 1):
        return {}

    content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": text}]
    messages = [{"role": "user", "content": content}]
    split = case.params[encoder]["split_images"]
    inputs = processor(
        text=processor.apply_chat_template(messages, add_generation_prompt=True),
        images=pictures or None,
        add_special_tokens=False,
        return_tensors="pt",
        **({} if split is None else {"do_image_splitting": split}),
    )
    model = AutoModelForImageTextToText.from_pretrained(
        checkpoint, dtype=dtype, trust_remote_code=False, use_safetensors=True
    )
    answer = generate(model.to(device), processor.tokenizer, inputs.to(device), case.params[stage])
    return {stage: [answer]}


REFERENCE = Reference("the whole model in transformers", _run, args=FLOAT32, inputs=_inputs)
