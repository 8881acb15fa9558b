"""The model done the plain way, to check the fast way against and to time it.

transformers' Llama runs every row with its padding and computes every logit, and the sampling
loops take no shortcut. Only the order of the random draws is shared with the real samplers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from stagemesh_services.models.dynin.config import PREFIX, Config
from stagemesh_services.models.dynin.files import Weights
from stagemesh_services.models.dynin.plan import Plan, mask_schedule
from stagemesh_services.models.dynin.prompts import EOA, Prompt, Vocabulary

# From ids and what is visible of them, both [rows, length], to [rows, length, vocabulary].
Forward = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_LLAMA_NAMES = {
    "wte": "model.embed_tokens",
    "ln_f": "model.norm",
    "ff_out": "lm_head",
}
_LLAMA_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "q_proj": "self_attn.q_proj",
    "k_proj": "self_attn.k_proj",
    "v_proj": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "ff_norm": "post_attention_layernorm",
    "ff_proj": "mlp.gate_proj",
    "up_proj": "mlp.up_proj",
    "ff_out": "mlp.down_proj",
}


def llama(config: Config, weights: Weights) -> Forward:
    settings = LlamaConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.width,
        intermediate_size=config.mlp_width,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        num_key_value_heads=config.kv_heads,
        rms_norm_eps=config.norm_eps,
        max_position_embeddings=config.context,
        rope_parameters={"rope_type": "default", "rope_theta": config.rope_theta},
    )
    names = _LLAMA_NAMES | {
        f"blocks.{n}.{ours}": f"model.layers.{n}.{theirs}"
        for n in range(config.layers)
        for ours, theirs in _LLAMA_LAYER_NAMES.items()
    }
    with torch.device("meta"):
        model: Any = LlamaForCausalLM(settings).eval()
    renamed = {f"{names[name]}.weight": weights[f"{PREFIX}{name}.weight"] for name in names}
    model.load_state_dict(renamed, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(settings).to(model.device)

    @torch.inference_mode()
    def forward(ids: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        # A mask of four dimensions replaces the causal one.
        mask = visible[:, None, None, :].expand(-1, 1, ids.shape[1], -1)
        return model(input_ids=ids, attention_mask=mask, use_cache=False).logits

    return forward


class PlainSampler:
    def __init__(self, forward: Forward, plan: Plan, vocabulary: Vocabulary, device: str) -> None:
        self._forward, self._plan, self._vocabulary = forward, plan, vocabulary
        self.ids = torch.tensor(plan.prompt.ids, device=device)
        self.visible = self._visible(plan.prompt)
        self._slots = slice(plan.prompt.slots.start, plan.prompt.slots.stop)
        self._generator = torch.Generator(device).manual_seed(plan.seed)
        self._random = np.random.default_rng(plan.seed)

    def steps(self) -> Iterator[None]:
        return self._image_steps() if self._plan.makes == "image" else self._block_steps()

    def run(self) -> tuple[list[int], str]:
        """The output without any offset, and the finish reason."""
        for _ in self.steps():
            pass
        ids, vocabulary = self.ids[self._slots].tolist(), self._vocabulary
        if self._plan.makes == "image":
            return [vocabulary.image.index(each) for each in ids], "stop"
        text = self._plan.makes == "text"
        kept, ends = (vocabulary.text, vocabulary.text_ends)
        if not text:
            kept, ends = vocabulary.speech, frozenset({EOA, vocabulary.eos})
        end = next((n for n, each in enumerate(ids) if each in ends), len(ids))
        output = [kept.index(each) for each in ids[:end] if each in kept]
        return output, "stop" if end < len(ids) else "length"

    def _block_steps(self) -> Iterator[None]:
        plan, vocabulary, answer = self._plan, self._vocabulary, self.ids[self._slots]
        speech, classes = plan.makes == "audio", None
        if speech:
            classes = self.ids.new_tensor([*vocabulary.speech, EOA, vocabulary.eos])
        blocks = torch.arange(len(answer), device=answer.device).split(plan.block_length)
        for masked in blocks:
            for share in masked.tensor_split(max(1, plan.steps // len(blocks))):
                if not len(share):
                    continue
                blank = self.ids.clone()
                blank[self._slots if speech else slice(self._slots.start)] = vocabulary.mask
                logits = self._logits(blank, self.visible, masked, classes)
                if classes is None:
                    choice, chance = self._sample(logits.double(), plan.temperature)
                    if plan.remasking == "random":
                        chance = torch.from_numpy(self._random.random(len(masked))).to(chance)
                else:
                    choice, chance = self._sample(logits / (plan.temperature or 1), 1)
                    choice = classes[choice]
                order = chance.argsort(descending=True, stable=True)
                answer[masked[order[: len(share)]]] = choice[order[: len(share)]]
                masked = masked[order[len(share) :]].sort().values
                yield

    def _image_steps(self) -> Iterator[None]:
        plan, vocabulary, answer = self._plan, self._vocabulary, self.ids[self._slots]
        assert plan.blank is not None
        prefix = self.ids.new_tensor(plan.blank.ids[: (512 if plan.task == "t2i" else 336) + 1])
        classes, visible = self.ids.new_tensor(vocabulary.image), self._visible(plan.blank)
        temperature = plan.temperature
        for step in range(1, plan.steps + 1):
            masked = (answer == vocabulary.mask).nonzero()[:, 0]
            blank = torch.cat((prefix, self.ids[len(prefix) :]))
            choice, chance = self._sample(self._logits(blank, visible, masked, classes), 1)
            answer[masked] = classes[choice]
            if step < plan.steps:
                confidence = chance.new_full(answer.shape, torch.finfo(chance.dtype).max)
                confidence[masked] = chance
                share = mask_schedule(plan.schedule)(torch.tensor(step / plan.steps))
                count = max(1, min(int(len(answer) * share), len(masked) - 1))
                temperature *= 1 - step / plan.steps
                noise = torch.from_numpy(self._random.gumbel(size=len(answer))).to(answer.device)
                score = confidence.log() + temperature * noise
                answer[score < score.sort().values[count]] = vocabulary.mask
            yield

    def _logits(
        self,
        blank: torch.Tensor,
        blank_visible: torch.Tensor,
        slots: torch.Tensor,
        classes: torch.Tensor | None,
    ) -> torch.Tensor:
        scale = self._plan.guidance
        ids, visible = torch.stack((self.ids, blank)), torch.stack((self.visible, blank_visible))
        rows = 2 if scale else 1
        logits = self._forward(ids[:rows], visible[:rows])[:, self._slots]
        logits = (logits if classes is None else logits[..., classes])[:, slots].float()
        return (1 + scale) * logits[0] - scale * logits[1] if scale else logits[0]

    def _sample(
        self, logits: torch.Tensor, temperature: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        choice = logits.argmax(1)
        if temperature:
            uniform = torch.empty_like(logits).uniform_(generator=self._generator)
            choice = (logits / temperature - (-uniform.log()).log()).argmax(1)
        return choice, logits.softmax(1).gather(1, choice[:, None])[:, 0]

    def _visible(self, prompt: Prompt) -> torch.Tensor:
        visible = torch.ones_like(self.ids, dtype=torch.bool)
        visible[prompt.padding.start : prompt.padding.stop] = False
        return visible
