"""Sesame's CSM as two stages: a voice that stagemesh does not ship, added as a user would add it.

python examples/tiny_csm.py /tmp/tiny-csm
stagemesh run examples/csm.yaml --model /tmp/tiny-csm --text hello --out out
"""

import asyncio
from contextlib import aclosing
from typing import ClassVar

import torch
from transformers import CsmForConditionalGeneration, DynamicCache, MimiModel

from stagemesh import Chunk, Conversation, Param
from stagemesh_services.kit import (
    CausalModel,
    Checkpoint,
    FramePlugin,
    LanguageModel,
    Prompt,
    Vocoder,
    pick,
    render,
)

# What CSM's makers sample a frame's later codes with.
TEMPERATURE, TOP_K = 0.9, 50


class DepthDecoder(FramePlugin):
    """The backbone samples a frame's first code, and this draws the others, one after another."""

    def __init__(self, model, csm):
        super().__init__(model, groups=csm.config.num_codebooks)
        self.depth, self.embed_frame = csm.depth_decoder, csm.backbone_model.embed_tokens

    def complete(self, hidden, first, draws):
        depth, cache = self.depth.model, DynamicCache()
        codes, rows = [first], torch.stack([hidden, depth.embed_tokens(first)], dim=1)
        for group, head in enumerate(self.depth.codebooks_head.weight):
            states = depth(inputs_embeds=rows, past_key_values=cache, use_cache=True)
            logits = states.last_hidden_state[:, -1] @ head
            codes.append(pick(logits / TEMPERATURE, draws[:, group], TOP_K))
            rows = depth.embed_tokens(codes[-1] + (group + 1) * depth.vocab_size)[:, None]
        return torch.stack(codes, dim=1)

    def embed(self, frames):
        return self.embed_frame(frames[:, None])[:, 0]


class Talker:
    """Text in, one frame of codes a step out."""

    tensors = "torch"
    openai_tasks = ("speak",)
    args = LanguageModel.torch_args
    params = LanguageModel.code_params | {"speaker": Param(int, 0, "Who speaks.", minimum=0)}

    def __init__(self, model, device, args):
        checkpoint = Checkpoint(model, device, args, model_type="csm")
        csm = checkpoint.load(CsmForConditionalGeneration).to(device)
        backbone = CausalModel(csm.backbone_model, csm.lm_head, csm.embed_text_tokens)
        plugin = DepthDecoder(backbone, csm)
        self.model = LanguageModel(checkpoint, args, lambda: backbone, plugin=plugin, stop_ids=())
        self.watch, self.close = self.model.watch, self.model.close
        self.tokenizer, self.end_code = checkpoint.tokenizer, csm.config.codebook_eos_token_id

    async def __call__(self, request):
        context = self.model.context_length
        async for turn in Conversation(request, context):
            text = {"type": "text", "text": turn.messages[-1]["content"]}
            message = {"role": str(request.params["speaker"]), "content": [text]}
            ids = await asyncio.to_thread(render, self.tokenizer, [message], context)
            async with aclosing(self.model.generate(request, Prompt(ids))) as chunks:
                async for chunk in chunks:
                    if self.is_end(chunk) and not request.params["ignore_eos"]:
                        yield Chunk(finish_reason="stop", segment_end=True)
                        break
                    yield chunk

    def is_end(self, chunk):
        """CSM ends its speech with a whole frame, and not with one token."""
        return "codes" in chunk.data and bool((chunk.data["codes"][0, :-1] == self.end_code).all())


class Codec(MimiModel):
    """The codec inside a CSM checkpoint, without the rest."""

    _keys_to_ignore_on_load_unexpected: ClassVar = [
        r"^(backbone_model|depth_decoder|embed_text_tokens|lm_head)\."
    ]


class Speaker:
    """Frames in, sound out."""

    tensors = "torch"
    args = Checkpoint.args | Vocoder.args

    def __init__(self, model, device, args):
        checkpoint = Checkpoint(model, device, args, model_type="csm", auto_dtype="float32")
        config = checkpoint.config.codec_config
        codec = checkpoint.load(Codec, config=config, key_mapping={r"^codec_model\.": ""})
        codec.to(device)
        self.vocoder = Vocoder(
            lambda codes: codec.decode(codes).audio_values[:, 0],
            device,
            args,
            groups=checkpoint.config.num_codebooks,
            codebook_size=config.codebook_size,
            sample_rate=config.sampling_rate,
            frame_samples=config.frame_size,
        )

    def __call__(self, request):
        return self.vocoder(request)
