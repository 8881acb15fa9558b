"""Runs one of transformers' causal models on packed batches, or says why it cannot."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from stagemesh.errors import invalid
from stagemesh.limits import MIB
from stagemesh.plugin import Batch
from stagemesh_services.engines.device import prepack_linears
from stagemesh_services.engines.hooks import Hooks
from stagemesh_services.engines.interface import EMBEDDED, Sampling
from stagemesh_services.engines.torch import sampler
from stagemesh_services.engines.torch.attention import IMPLEMENTATION, PackedBatch, Piece, upload
from stagemesh_services.engines.torch.job import MAX_FORCED
from stagemesh_services.engines.torch.kv_cache import KVCache, blocks_for
from stagemesh_services.engines.torch.logits import Scores, restrict
from stagemesh_services.engines.torch.memory import cache_bytes, warm_pinned_memory
from stagemesh_services.engines.torch.outputs import Outputs
from stagemesh_services.engines.torch.windows import Reach

logger = logging.getLogger(__name__)

# Not cuDNN's, which compiles a plan for every new shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_PROBE_TOKENS = 12
_INT8_TOLERANCE = 0.1


class NotInt8(Exception):
    """Why a model cannot have 8-bit weights. The attempt has spoilt it."""


class Runner:
    """Runs `model` on packed batches. From then on, that works only through `forward`."""

    def __init__(self, model: Any, stays: bool = True, int8: bool = False) -> None:
        """`stays` is false where a user's plugin will get the model, and may change it.

        `int8` is for a CPU, and for hooks that leave the model's inputs and layers alone.
        """
        self._model = model.eval().requires_grad_(False)
        self.device: torch.device = model.device
        self.vocab_size, self.hidden_size = model.get_input_embeddings().weight.shape
        config = model.config.get_text_config()
        self.cache = KVCache(blocks=2)
        self.sample: Callable[..., torch.Tensor] = sampler.sample
        self.restrict = restrict
        self.graphs: Any = None
        self.runs_ahead = False
        # For each id and each stand-in, the token. The last is EMBEDDED, as an index and a value.
        self._meanings: torch.Tensor | None = None
        self._batch_class: Callable[..., Any] = PackedBatch
        try:
            self._windows = _windows(config)
            check = self._adopt(int8)
            self._longest = _longest_context(config)
        except Exception as error:
            if int8:
                raise NotInt8(str(error)) from error
            name = type(model).__name__
            raise invalid(f"the torch engine cannot run {name}: {error}") from error
        self.stand_in = max(self.vocab_size, self.output_size)
        if _wants_kernels(self.device):
            self._use_kernels(check, stays)

    def cache_budget(
        self, mib: int | None, fraction: float | None, max_batch_size: int, prefill_tokens: int
    ) -> int:
        def largest_step() -> None:
            prompt = Piece([0] * prefill_tokens, 0, [0] * blocks_for(prefill_tokens))
            self._sample_every_way(self.forward([prompt] + [Piece([0], 0, [0])] * max_batch_size))

        return mib * MIB if mib else cache_bytes(self.device, fraction, largest_step)

    def allocate(
        self, budget: int, max_batch_size: int, prefill_tokens: int, context_length: int | None
    ) -> int:
        """Makes the cache. Returns the longest context, which always fits in it."""
        if context_length and context_length > self._longest:
            raise invalid(f"context_length is {context_length}, but the model's is {self._longest}")
        longest, (groups, grouped_bytes) = context_length or self._longest, self.cache.grouped()
        whole = Reach(self.cache.longest_window, max(prefill_tokens, 1 + MAX_FORCED), 0)
        layouts = [
            (whole, self.cache.block_bytes),
            (whole._replace(parts=groups - 1), grouped_bytes),
        ]
        # The plain one, unless the other lets a context be longer, or a full one be smaller.
        reach, size = min(
            layouts,
            key=lambda each: (
                -min(longest, each[0].tokens_in(budget // each[1])),
                each[0].blocks_for(longest) * each[1],
            ),
        )
        blocks = min(max_batch_size * reach.blocks_for(longest), budget // size)
        if blocks < reach.blocks_for(context_length or 1):
            least = min(each.blocks_for(context_length or 1) * taken for each, taken in layouts)
            needed = -(-least // MIB)
            raise invalid(f"one full context needs a kv_cache_mib of {needed}, not {budget // MIB}")
        self.cache = KVCache(blocks, self.cache, groups=1 + reach.parts)
        self.sliding = (self.cache.pages, reach) if reach.parts else None
        self.context_length = min(longest, reach.tokens_in(blocks))
        return self.context_length

    @torch.inference_mode()
    def warm_up(
        self, hooks: Hooks | None, max_batch_size: int, prefill_tokens: int, graphs: bool
    ) -> None:
        """Captures the graphs and compiles the kernels, so that no request waits for that."""
        if _may_run_ahead(self.device) and not hooks:
            self.runs_ahead = True
            self._meanings = torch.arange(self.stand_in + max_batch_size + 1, device=self.device)
            self._meanings[-1:].fill_(EMBEDDED)
            self.stand_in_for(self._meanings[:1].clone())
        if self._batch_class is PackedBatch:
            return
        if graphs:
            from stagemesh_services.engines.torch.gpu.graphs import LayerGraphs
            from stagemesh_services.engines.torch.gpu.sampler import GraphedSampler

            layers = self._model.base_model
            sizes = (max_batch_size, max_batch_size + prefill_tokens, self.context_length)
            self.graphs = LayerGraphs(layers, self.cache, self._windows, hooks, *sizes)
            self.sample = GraphedSampler(max_batch_size, self.output_size, self.device)
        pieces = [Piece([0], 0, [0])]
        batch, example = self._batch(pieces), hooks.example_inputs if hooks else {}
        embeds = self._embed(pieces, batch)[None]
        logits = self._logits(batch, {**example, "inputs_embeds": embeds})
        self._sample_every_way(logits)
        if self.device.type == "cuda":
            self._load_kernels(logits, max_batch_size)
        if graphs and not self.graphs.by_form:
            reason = "its base_model is not called with embeddings and positions alone"
            logger.warning("steps run without CUDA graphs: %s", reason)

    @torch.inference_mode()
    def forward(self, pieces: list[Piece]) -> torch.Tensor:
        """Adds the pieces to the cache. Returns the logits after each: [pieces, vocabulary]."""
        batch = self._batch(pieces)
        # One graph serves prompts of both kinds, by always taking embeddings.
        if self._batch_class is not PackedBatch or any(each.embeds is not None for each in pieces):
            return self._logits(batch, {"inputs_embeds": self._embed(pieces, batch)[None]})
        return self._logits(batch, {"input_ids": self._ids(batch)[None]})

    @torch.inference_mode()
    def stand_in_for(self, tokens: torch.Tensor) -> None:
        """From now on, the id `stand_in + n` in a piece means the nth of these."""
        assert self._meanings is not None
        first = self.stand_in
        # Any other ends its answer, so the step that reads it is dropped.
        torch.clamp(tokens, 0, self.vocab_size - 1, out=self._meanings[first : first + len(tokens)])

    @torch.inference_mode()
    def forward_with_hooks(self, pieces: list[Piece], hooks: Hooks) -> tuple[torch.Tensor, Outputs]:
        packed = self._batch(pieces)
        batch = Batch(
            slots=[piece.slot for piece in pieces],
            rows=packed.rows(),
            positions=[range(piece.start, piece.end) for piece in pieces],
            last_ids=[piece.last_id for piece in pieces],
            embeds=self._embed(pieces, packed),
        )
        inputs = hooks.before(batch)
        inputs["inputs_embeds"] = inputs["inputs_embeds"][None]
        outputs: list[Outputs] = []

        # Inside the model's own forward, which may scale or cap the logits after its head.
        def after_layers(module: Any, args: Any, result: Any) -> None:
            given = result[0][0]
            outputs[:] = [Outputs(hooks, batch, given, packed.last_rows)]
            if outputs[0].hidden is not given:
                result[0][0] = outputs[0].hidden = outputs[0].hidden.clone()

        with self._model.base_model.register_forward_hook(after_layers):
            logits = self._logits(packed, inputs)
        if not outputs:
            raise NotImplementedError("the model's hidden states are not its base_model's output")
        return hooks.logits(logits, batch), outputs[0]

    def _load_kernels(self, logits: torch.Tensor, max_batch_size: int) -> None:
        """Libraries choose their kernels by size, and load each when it is first used."""
        warm_pinned_memory()
        head: Any = getattr(self._model, "lm_head", None)
        for rows in range(1, max_batch_size + 1) if isinstance(head, torch.nn.Linear) else ():
            head(head.weight.new_zeros(1, rows, head.in_features))
        for power in range(1, max_batch_size.bit_length()):
            self._sample_every_way(logits.repeat(1 << power, 1))
        torch.cuda.empty_cache()

    def _batch(self, pieces: list[Piece]) -> PackedBatch:
        if self.graphs:
            return self.graphs.batch(pieces)
        return self._batch_class(pieces, self.cache, self._windows, self.device)

    def _ids(self, batch: PackedBatch) -> torch.Tensor:
        return batch.token_ids if self._meanings is None else self._meanings[batch.token_ids]

    def _embed(self, pieces: list[Piece], batch: PackedBatch) -> torch.Tensor:
        given = [upload(piece.embeds, self.device) for piece in pieces if piece.embeds is not None]
        if not given:
            return self._model.get_input_embeddings()(self._ids(batch))
        embeds = self._model.get_input_embeddings()(self._ids(batch).clamp(min=0))
        rows = torch.cat([each.to(embeds) for each in given])
        return embeds.masked_scatter_((batch.token_ids == EMBEDDED)[:, None], rows)

    @torch.inference_mode()
    def _sample_every_way(self, logits: torch.Tensor) -> None:
        self.restrict(logits.clone(), [0], torch.ones(1, 2, dtype=torch.int32))
        scores = Scores(logits, dict.fromkeys(range(len(logits)), 20))
        for top_k in (0, 50):
            sampling = Sampling(1, 1.0, 0.9, top_k, repetition_penalty=2, presence_penalty=1)
            draws = [sampler.Draw(sampling, [0], 0, written=1)] * len(logits)
            scores.of(self.sample(logits.clone(), draws).tolist())

    def _logits(self, batch: PackedBatch, inputs: dict[str, Any]) -> torch.Tensor:
        with sdpa_kernel(_KERNELS):
            output = self._model(
                **{"position_ids": batch.positions[None]} | inputs,
                logits_to_keep=batch.last_rows,
                use_cache=False,
                packed_batch=batch,
            )
        if batch.attention_calls < len(self._windows):
            raise NotImplementedError("not all of its layers use transformers' attention interface")
        return output.logits[0].float()

    def _adopt(self, int8: bool) -> Callable[[], None]:
        """Switches the model to packed attention. Returns the check that it has just passed."""
        model = self._model
        if not model.is_backend_compatible():
            raise NotImplementedError("it does not use transformers' attention interface")
        random = torch.Generator().manual_seed(0)
        tokens = torch.randint(self.vocab_size, (2, _PROBE_TOKENS), generator=random)
        if int8:
            from stagemesh_services.engines.torch.int8.model import converted

            with converted(model, self._windows, tokens) as expected:
                self._check_logits(tokens, expected, int8)
        else:
            model.set_attn_implementation("eager")
            with torch.inference_mode():
                expected = model(input_ids=tokens.to(self.device), use_cache=False).logits.float()
            model.set_attn_implementation(IMPLEMENTATION)
            if self.device.type == "cpu" and not _wants_kernels(self.device):
                prepack_linears(model, model.dtype)
            self._check_logits(tokens, expected, int8)
        self.output_size: int = expected.shape[-1]
        return partial(self._check_logits, tokens, expected, int8)

    def _check_logits(self, tokens: torch.Tensor, expected: torch.Tensor, int8: bool) -> None:
        errors = []
        for start, end in ((0, 5), (5, 9), (9, 10), (10, 11), (11, _PROBE_TOKENS)):
            pieces = [Piece(row[start:end], start, [i]) for i, row in enumerate(tokens.tolist())]
            wanted = expected[:, end - 1]
            errors.append((self.forward(pieces) - wanted).norm(dim=1) / wanted.norm(dim=1))
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.2
        cause, tolerance = ("rounding", _INT8_TOLERANCE) if int8 else ("batching", tolerance)
        # The median, since rounding alone can send a token to another expert.
        if not (error := float(torch.cat(errors).median())) < tolerance:
            raise NotImplementedError(f"{cause} changes its logits by {error:.1%}")

    def _use_kernels(self, check: Callable[[], None], stays: bool) -> None:
        """Triton may be missing, or lack a C compiler, or not know this GPU."""
        try:
            from stagemesh_services.engines.torch.gpu import fusion, paged_batch
            from stagemesh_services.engines.torch.gpu import sampler as gpu_sampler

            self._batch_class = paged_batch.PagedBatch
            with fusion.fused_unless_raising(self._model.base_model, stays):
                check()
            self.sample, self.restrict = gpu_sampler.sample, gpu_sampler.restrict
        except Exception as error:
            self._batch_class = PackedBatch
            reason = str(error).strip().rpartition("\n")[2]
            logger.warning("steps run without Triton kernels or CUDA graphs: %s", reason)


def _wants_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def _may_run_ahead(device: torch.device) -> bool:
    """Whether the host is free while the model runs."""
    return device.type == "cuda"


def _windows(config: Any) -> list[int | None]:
    """How far back each layer sees; None is all the way."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        return [window] * config.num_hidden_layers
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"it has layers of type {', '.join(sorted(others))}")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _longest_context(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this, transformers changes the frequencies of every row in the batch.
        return rope["original_max_position_embeddings"]
    return config.max_position_embeddings
