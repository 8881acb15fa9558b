"""A language model that writes frames of codes: it samples the first, and a plugin the others."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from stagemesh import ModelPlugin
from stagemesh.plugin import Batch, Outputs, PluginRequest
from stagemesh_services.engines.cuda_graph import graphed

_GRAPH_BATCHES = (1, 4, 16, 64, 256)


@dataclass
class _Speech:
    prompt_length: int
    random: torch.Generator | None
    # Every row after the prompt, since a sequence that loses its cache runs them again.
    rows: list[torch.Tensor] = field(default_factory=list)
    frame: torch.Tensor | None = None
    hidden: Any = None

    @property
    def length(self) -> int:
        return self.prompt_length + len(self.rows)

    def draws(self, count: int) -> torch.Tensor:
        return torch.rand(count, generator=self.random) if self.random else torch.zeros(count)


class FramePlugin(ModelPlugin):
    """Completes each frame of `groups` codes, feeds it back, and sends it as `data["codes"]`.

    Give it to a `LanguageModel` as `plugin`. A frame leaves with the token after its own, so N
    tokens give N - 1 frames. With `extra_width`, each frame also gets a row from `extra`.
    """

    def __init__(self, model: Any, groups: int, extra_width: int = 0) -> None:
        super().__init__(model, {})
        self._groups, self._extra_width = groups, extra_width
        self._speeches: dict[int, _Speech] = {}

    def complete(
        self, hidden: torch.Tensor, first: torch.Tensor, draws: torch.Tensor, *extra: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The frames, `[n, groups]`, and the rows that the model reads next, `[n, hidden]`.

        `first` are the sampled codes, `hidden` the states that they came from, and `draws` are for
        `pick`, `[n, groups - 1]`. It runs as a CUDA graph, so it should read no tensor's value.
        """
        raise NotImplementedError

    def extra(self, slot: int, frame: int) -> torch.Tensor:
        """The row that goes with a slot's frame of that number, on the CPU."""
        raise NotImplementedError

    def frames_begun(self, slot: int) -> int:
        """How many the slot will have after its next step."""
        speech = self._speeches[slot]
        return len(speech.rows) + (speech.hidden is not None)

    def dummy_run(self, num_tokens: int) -> None:
        width, dtype = self.model.get_input_embeddings().weight.shape[1], self.model.dtype
        examples = [
            (
                torch.zeros(size, width, dtype=dtype),
                torch.zeros(size, dtype=torch.long),
                torch.zeros(size, self._groups - 1),
                *[torch.zeros(size, self._extra_width, dtype=dtype)] * bool(self._extra_width),
            )
            for size in _GRAPH_BATCHES
        ]
        self._complete = graphed(self.complete, self.model.device, examples)

    def on_add_request(self, slot: int, request: PluginRequest) -> None:
        seed, random = request.params["seed"], None
        if request.params["temperature"] > 0:
            random = torch.Generator()
            random.manual_seed(random.seed() if seed is None else seed)
        self._speeches[slot] = _Speech(len(request.data["prompt"].ids), random)

    def on_remove_request(self, slot: int) -> None:
        del self._speeches[slot]

    def prepare_extra_inputs(self, batch: Batch) -> dict[str, Any]:
        steps = zip(batch.slots, batch.positions, batch.last_ids, strict=True)
        if due := {slot: code for slot, at, code in steps if at.stop > self._speeches[slot].length}:
            self._add_frames(due)
        pieces = []
        for slot, rows, at in zip(batch.slots, batch.rows, batch.positions, strict=True):
            speech = self._speeches[slot]
            if at.start < (end := speech.prompt_length):
                pieces.append(batch.embeds[rows][: end - at.start])
            pieces += speech.rows[max(0, at.start - end) : max(0, at.stop - end)]
        return {"inputs_embeds": torch.cat(pieces)}

    def postprocess(
        self, hidden: Any, multimodal_outputs: Outputs, batch: Batch
    ) -> tuple[Any, Outputs]:
        for slot, rows, at in zip(batch.slots, batch.rows, batch.positions, strict=True):
            speech = self._speeches[slot]
            if at.stop == speech.length:
                speech.hidden = hidden[rows.stop - 1].clone()
                if speech.frame is not None:
                    multimodal_outputs[slot]["codes"] = speech.frame
        return hidden, multimodal_outputs

    def _add_frames(self, first_codes: dict[int, Any]) -> None:
        speeches = {slot: self._speeches[slot] for slot in first_codes}
        inputs = [
            torch.stack([speech.hidden for speech in speeches.values()]),
            torch.tensor(list(first_codes.values())),
            torch.stack([speech.draws(self._groups - 1) for speech in speeches.values()]),
        ]
        if self._extra_width:
            inputs.append(torch.stack([self.extra(s, len(speeches[s].rows)) for s in speeches]))
        frames, rows = (each[: len(speeches)].clone().split(1) for each in self._complete(*inputs))
        for speech, frame, row in zip(speeches.values(), frames, rows, strict=True):
            speech.frame = frame
            speech.rows.append(row)


def pick(logits: torch.Tensor, draws: torch.Tensor, top_k: int, top_p: float = 1.0) -> torch.Tensor:
    """Samples each row with its draw from [0, 1), without a trip to the host. 0 is greedy."""
    best, codes = logits.topk(min(top_k, logits.shape[1]))
    sums = best.softmax(dim=1, dtype=torch.float32).cumsum(dim=1)
    # Rounding can leave the whole sum under `top_p`.
    kept = torch.where(sums < top_p, sums[:, -1:], sums).amin(dim=1)
    return codes.gather(1, (sums < (draws * kept)[:, None]).sum(dim=1, keepdim=True))[:, 0]
