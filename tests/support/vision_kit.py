"""A tiny SmolVLM checkpoint in the released layout, and the whole model as the reference."""

import json

import numpy as np
import PIL.Image
import torch
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    Idefics3Config,
    Idefics3ImageProcessor,
    Idefics3Processor,
    SmolVLMConfig,
)
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

import tiny

CHAT_TEMPLATE = (
    "<start>{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def checkpoint(folder, is_second=False):
    tokenizer = tiny.byte_tokenizer(None)
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens(["<global-img>", *places], special_tokens=True)
    pictures = Idefics3ImageProcessor(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    processor = Idefics3Processor(pictures, tokenizer, 4, CHAT_TEMPLATE)
    processor.save_pretrained(folder)
    if is_second:
        _as_second(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = (SmolVLMConfig if is_second else Idefics3Config)(
        text_config=tiny.causal_model(vocab_size=len(tokenizer), head_dim=32).config.to_dict(),
        vision_config={**sizes, "num_hidden_layers": 1, "image_size": 32, "patch_size": 8},
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=0,
        initializer_range=0.2,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if weight.dim() > 1:  # large enough that the pictures decide the tokens
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder)
    return str(folder)


def _as_second(folder):
    """SmolVLM2's files, as released. Like theirs, the template writes nothing for a video."""
    names = {"processor_class": "SmolVLMProcessor"}
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    sampling = {"fps": 1, "max_frames": 5, "video_size": {"longest_edge": 32}}
    pictures = {"image_processor_type": "SmolVLMImageProcessor", "video_sampling": sampling}
    (folder / "processor_config.json").write_text(json.dumps(names | {"image_seq_len": 4}))
    (folder / "preprocessor_config.json").write_text(json.dumps(names | sizes | pictures))
    unseen = DEFAULT_CHAT_TEMPLATE.replace("{{ '<video>' }}", "")
    (folder / "chat_template.jinja").write_text(unseen)


def noise(width=50, height=40, seed=0):
    return PIL.Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


class WholeModel:
    def __init__(self, checkpoint):
        self.processor = AutoProcessor.from_pretrained(checkpoint)
        self.model = AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32)

    def inputs(self, *messages, **options):
        """A message is a role, then its strings and pictures."""
        chat = [
            {"role": role, "content": [_part(each) for each in parts]} for role, *parts in messages
        ]
        pictures = [part for parts in messages for part in parts if not isinstance(part, str)]
        text = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        return self.processor(text=text, images=pictures or None, return_tensors="pt", **options)

    def greedy(self, inputs, count=12):
        output = self.model.generate(**inputs, do_sample=False, max_new_tokens=count)
        return output[0, inputs["input_ids"].shape[1] :].tolist()


def _part(part):
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
