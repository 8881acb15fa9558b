"""A language model that writes frames of codes: it samples the first, and a plugin the others."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stagemesh.plugin import Batch, PluginRequest
from stagemesh_services.engines.cuda_graph import graphed
from stagemesh_services.engines.hooks import FrameMaker
from stagemesh_services.engines.torch.attention import upload

_GRAPH_BATCHES = (1, 4, 16, 32, 64, 128, 192, 256)


@dataclass(slots=True)
class _Speech:
    prompt_length: int
    # 0 is greedy.
    seed: int
    # The bytes of every frame, since a sequence that loses its cache reads them again.
    frames: list[bytes] = field(default_factory=list)


class FramePlugin(FrameMaker):
    """Completes each frame of `groups` codes, feeds it back, and sends it as `data["codes"]`.

    Give it to a `LanguageModel` as `plugin`. A frame leaves with its first code's token, and the
    token that ends the answer has none. With `extra_width`, each frame is read with a row from
    `extra`, of `extra_dtype` or else of the model's.
    """

    def __init__(
        self, model: Any, groups: int, extra_width: int = 0, extra_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(model, {})
        self._groups, self._extra_width, self._extra_dtype = groups, extra_width, extra_dtype
        self._speeches: dict[int, _Speech] = {}

    def complete(
        self, hidden: torch.Tensor, first: torch.Tensor, draws: torch.Tensor
    ) -> torch.Tensor:
        """The frames, `[n, groups]`.

        `first` are the sampled codes, `hidden` the states that they came from, and `draws` are for
        `pick`, `[n, groups - 1]`. It runs as a CUDA graph, so it should read no tensor's value.
        """
        raise NotImplementedError

    def embed(self, frames: torch.Tensor, *extra: torch.Tensor) -> torch.Tensor:
        """The rows that the model reads for these frames, `[n, hidden]`. It is a graph too."""
        raise NotImplementedError

    def extra(self, slot: int, frame: int) -> torch.Tensor:
        """The row that goes with a slot's frame of that number, on the CPU."""
        raise NotImplementedError

    def frames_made(self, slot: int) -> int:
        """The slot's next step reads the last of them."""
        return len(self._speeches[slot].frames)

    def dummy_run(self, num_tokens: int) -> None:
        model, groups = self.model, self._groups
        hidden = torch.zeros(1, model.get_input_embeddings().weight.shape[1], dtype=model.dtype)
        frame = torch.zeros(1, groups, dtype=torch.long)
        row = torch.zeros(1, self._extra_width, dtype=self._extra_dtype or model.dtype)
        extra = [row] * bool(self._extra_width)

        def buckets(*row: torch.Tensor) -> list[list[torch.Tensor]]:
            return [[torch.cat([each] * size) for each in row] for size in _GRAPH_BATCHES]

        drawn = buckets(hidden, frame[:, 0], torch.zeros(1, groups - 1))
        self._complete = graphed(self._complete_sampled, model.device, drawn)
        self._embed = graphed(self.embed, model.device, buckets(frame, *extra))

    def on_add_request(self, slot: int, request: PluginRequest) -> None:
        seed = random.Random(request.params["seed"]).getrandbits(63) | 1
        is_drawn = request.params["temperature"] > 0
        self._speeches[slot] = _Speech(len(request.data["prompt"].ids), seed * is_drawn)

    def on_remove_request(self, slot: int) -> None:
        del self._speeches[slot]

    def prepare_extra_inputs(self, batch: Batch) -> dict[str, Any]:
        places, frames, extras = [], [], []
        for slot, rows, at in zip(batch.slots, batch.rows, batch.positions, strict=True):
            speech = self._speeches[slot]
            first = at.start - speech.prompt_length
            for number in range(max(first, 0), first + len(at)):
                places.append(rows.start + number - first)
                frames.append(speech.frames[number])
                if self._extra_width:
                    extras.append(self.extra(slot, number))
        if not places:
            return {}
        device, embeds = batch.embeds.device, batch.embeds
        inputs = [
            torch.frombuffer(bytearray().join(frames), dtype=torch.long).view(len(places), -1)
        ]
        inputs += [torch.stack(extras)] if extras else []
        read = self._embed(*(upload(each, device) for each in inputs))[: len(places)]
        if len(places) == len(embeds):
            return {"inputs_embeds": embeds.copy_(read)}
        index = upload(torch.from_numpy(np.array(places)), device)
        return {"inputs_embeds": embeds.index_copy_(0, index, read.to(embeds.dtype))}

    def draw_frames(self, tokens: torch.Tensor, hidden: torch.Tensor, batch: Batch) -> torch.Tensor:
        speeches = [self._speeches[slot] for slot in batch.slots]
        counters = np.array([(each.seed, len(each.frames)) for each in speeches], np.uint64)
        draws = upload(torch.from_numpy(_draws(counters, self._groups - 1)), hidden.device)
        return self._complete(hidden, tokens, draws)[: len(speeches)]

    def keep_frame(self, slot: int, frame: np.ndarray) -> None:
        self._speeches[slot].frames.append(frame.tobytes())

    def _complete_sampled(
        self, hidden: torch.Tensor, tokens: torch.Tensor, draws: torch.Tensor
    ) -> torch.Tensor:
        # A negative token is a failure, and its frame is dropped.
        return self.complete(hidden, tokens.clamp(min=0), draws).long()


def _draws(counters: np.ndarray, count: int) -> np.ndarray:
    """Numbers from [0, 1) that depend only on each row's seed and frame. A seed of 0 gives zeros.

    With no generator's state, a step that runs again draws the same. The mixing is SplitMix64's.
    """
    seeds, frames = counters[:, :1], counters[:, 1:]
    bits = seeds + (frames * count + np.arange(1, count + 1, dtype=np.uint64)) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return (bits >> 40).astype(np.float32) / (1 << 24) * (seeds > 0)


def pick(logits: torch.Tensor, draws: torch.Tensor, top_k: int, top_p: float = 1.0) -> torch.Tensor:
    """Samples each row with its draw from [0, 1), without a trip to the host. 0 is greedy."""
    best, codes = logits.topk(min(top_k, logits.shape[1]))
    sums = best.softmax(dim=1, dtype=torch.float32).cumsum(dim=1)
    # Rounding can leave the whole sum under `top_p`.
    kept = torch.where(sums < top_p, sums[:, -1:], sums).amin(dim=1)
    return codes.gather(1, (sums < (draws * kept)[:, None]).sum(dim=1, keepdim=True))[:, 0]
