"""Code of your own inside an autoregressive engine's step. Tensors here are torch's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from stagemesh.chunk import Chunk

# For each slot, what to add to the `data` of the chunk that this step gives its request.
Outputs = dict[int, dict[str, Any]]


@dataclass(frozen=True)
class PluginRequest:
    id: str
    params: dict[str, Any]
    # The `data` of the request's chunks, up to its first answer.
    data: dict[str, Any]


@dataclass(frozen=True)
class Batch:
    """One step. Each list has an entry for each slot; each row is one position of one slot."""

    slots: list[int]
    # The slot's part of `embeds` and of the hidden states. Some rows may be no slot's.
    rows: list[slice]
    # Where those rows stand in the slot's sequence. A position can run more than once.
    positions: list[range]
    # The token last sampled in the slot's present answer, or None before its first.
    last_ids: list[int | None]
    # What the model is about to read: [rows, hidden].
    embeds: Any


@dataclass(frozen=True)
class Sharing:
    """A plugin's word that a slot may skip a start that another request has computed."""

    # All of the request that changes what the model reads or computes. Only equal keys share.
    key: str | bytes = ""
    # How many of the first positions that holds for. None is all, answers included.
    length: int | None = None


class ModelPlugin:
    """Hooks in an engine's step, named by a stage's `plugin` key. They run one at a time.

    A slot is a number that stands for one request. A hook that raises fails that request alone.
    Every hook is optional. It may declare `args`, and `params` that join its stage's.
    """

    def __init__(self, model: Any, args: dict[str, Any]) -> None:
        """`model` is the engine's loaded `torch.nn.Module`; `args` are the pipeline file's."""
        self.model = model
        self.args = args

    def on_add_request(self, slot: int, request: PluginRequest) -> None:
        """Once for each request, before its first step."""

    def on_remove_request(self, slot: int) -> None:
        """Once for each `on_add_request` that returned, however the request ends."""

    def sharing(self, slot: int) -> Sharing | None:
        """Once, after `on_add_request`. With None, the slot keeps out of the prefix cache.

        Otherwise no hook sees the positions that it skips. vLLM does not ask, and skips none.
        """
        return None

    def prepare_extra_inputs(self, batch: Batch) -> dict[str, Any]:
        """Keyword arguments for the model. `inputs_embeds` takes the place of `batch.embeds`."""
        return {}

    def postprocess(
        self, hidden: Any, multimodal_outputs: Outputs, batch: Batch
    ) -> tuple[Any, Outputs]:
        """Gets the last hidden states, [rows, hidden]. Tokens are sampled from what it returns."""
        return hidden, multimodal_outputs

    def process_logits(self, logits: Any, batch: Batch) -> Any:
        """Gets each slot's next logits, [slots, vocabulary], before penalties and sampling."""
        return logits

    def dummy_run(self, num_tokens: int) -> dict[str, Any] | None:
        """Once, before the stage is ready, with the most prompt tokens that a step takes.

        It may return what `prepare_extra_inputs` would give for one row. CUDA graphs for such
        inputs are then captured at once, and not when a request first needs them.
        """
        return None

    def on_input(self, slot: int, chunk: Chunk) -> None:
        """Torch engine only. Gets every chunk, while the answer to the turn's first one runs."""

    def ready(self, slot: int) -> bool:
        """Torch engine only. False keeps the slot out of the batch until more input comes."""
        return True
