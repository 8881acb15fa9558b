"""The talker's prompt: the user's rows, the reply's three header tokens, and six with codes."""

from __future__ import annotations

import asyncio
from hashlib import sha256
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from stagemesh import Chunk, invalid
from stagemesh_services.kit import Checkpoint, Prompt, graphed
from stagemesh_services.models.qwen3_omni.prompt import FEW_ROWS, caught_up

_BUCKETS = (256, 1024, 4096)
_NO_CODE = -1


class _Ordered(NamedTuple):
    # The thinker's rows, whether each is of a medium, and the code that is added to it.
    tensors: tuple[torch.Tensor, ...]
    keys: list[bytes]
    positions: list[list[int]]


class TalkerPrompts:
    """Makes one from the first of a thinker's chunks. `talker` is transformers' module."""

    def __init__(self, checkpoint: Checkpoint, talker: Any) -> None:
        self._talker, self._config, self._dtype = talker, talker.config, checkpoint.dtype
        self._is_on_gpu = talker.device.type == "cuda"
        examples = (
            (self._zeros(size), torch.zeros(size, dtype=torch.bool), torch.full((size,), _NO_CODE))
            for size in _BUCKETS
        )
        self._projected = graphed(self._project, checkpoint.device, examples)

    def example(self) -> Chunk:
        """A reply's first chunk, for a question of one word and one row of media."""
        rows = self._zeros(3)
        data = {"user_text": rows[:1], "user_media": rows[:1], "header": rows, "marks": rows}
        data |= {"is_media": torch.tensor([0, 1]), "positions": torch.zeros(2, 3)}
        return Chunk(embeds=rows[:1], data=data)

    async def __call__(self, first: Chunk, voice: str) -> Prompt:
        given = [each for each in (first.embeds, *first.data.values()) if torch.is_tensor(each)]
        if all(each.is_cpu and each.shape[:1] < (FEW_ROWS,) for each in given):
            tensors, keys, positions = self._order(first, voice)
        else:
            tensors, keys, positions = await asyncio.to_thread(self._order, first, voice)
        if self._is_on_gpu:
            # On the engine's stream, so nothing waits for it: a wait would lose the GPU to others.
            rows = self._projected(*(each.pin_memory() for each in tensors))
        else:
            rows = await asyncio.to_thread(self._projected, *tensors)
        # `of` copies the rows, which the next call writes over.
        return Prompt.of([rows[: len(keys)]], keys=keys, positions=positions, data=first.data)

    def _zeros(self, count: int) -> torch.Tensor:
        return torch.zeros(count, self._config.thinker_hidden_size, dtype=self._dtype)

    def _order(self, first: Chunk, voice: str) -> _Ordered:
        config, data = self._config, first.data

        def rows(name: str, count: int) -> torch.Tensor:
            given = first.embeds if name == "embeds" else data.get(name)
            given = checked(given, name, count, config.thinker_hidden_size)
            return given.to("cpu", self._dtype).contiguous()

        is_media = (checked(data.get("is_media"), "is_media", None) != 0).cpu().numpy()
        count, media = len(is_media), int(is_media.sum())
        text = rows("user_text", count - media)
        user, keys = _interleaved(is_media, text, rows("user_media", media) if media else text[:0])
        marks, header, token = rows("marks", 3), rows("header", 3), rows("embeds", 1)
        pad, start, _ = marks.split(1)
        codes = [config.codec_nothink_id, config.codec_think_bos_id, config.codec_think_eos_id]
        codes += [config.speaker_id[voice], config.codec_pad_id, config.codec_bos_id]
        closing = b"".join([_bytes(marks).tobytes(), _bytes(token).tobytes(), voice.encode()])
        keys += [b"header" + row.tobytes() for row in _bytes(header)]
        keys += [b"code%d%b" % (at, closing) for at in range(len(codes))]
        tensors = (
            torch.cat([*user, header, pad, pad, pad, pad, start, token]),
            torch.from_numpy(np.append(is_media, [False] * (len(keys) - count))),
            torch.from_numpy(np.append(np.full(len(keys) - len(codes), _NO_CODE), codes)),
        )
        positions = checked(data.get("positions"), "positions", count, 3).long().cpu().numpy()
        # Without a picture they only count, which an engine does by itself.
        is_usual = (positions == np.arange(count)[:, None]).all()
        return _Ordered(tensors, keys, [] if is_usual else caught_up(positions))

    def _project(
        self, rows: torch.Tensor, is_media: torch.Tensor, codes: torch.Tensor
    ) -> torch.Tensor:
        """Both projections of every row, since picking rows would wait for the GPU."""
        talker = self._talker
        text, media = talker.text_projection(rows), talker.hidden_projection(rows)
        added = talker.model.get_input_embeddings()(codes.clamp(min=0))
        text += added.masked_fill_((codes == _NO_CODE)[..., None], 0)
        return torch.where(is_media[..., None], media, text)


def _interleaved(
    is_media: np.ndarray, text: torch.Tensor, media: torch.Tensor
) -> tuple[list[torch.Tensor], list[bytes]]:
    """The runs of both in their order, and a key for each row.

    A projection rounds by how many rows it is given, so rows are keyed by what goes into it.
    """
    runs: list[torch.Tensor] = []
    keys: list[bytes] = []
    used = [0, 0]
    edges = np.flatnonzero(np.diff(is_media.astype(np.int8), prepend=-1, append=-1))
    for start, end in pairwise(edges.tolist()):
        kind = int(is_media[start])
        runs.append((text, media)[kind][used[kind] : used[kind] + end - start])
        used[kind] += end - start
        if kind:  # A medium comes again whole or not at all, so it is hashed as one.
            digest = sha256(_bytes(runs[-1]).data).digest()
            keys += [b"media%b%d" % (digest, row) for row in range(end - start)]
        else:
            keys += [b"text" + row.tobytes() for row in _bytes(runs[-1])]
    return runs, keys


def _bytes(rows: torch.Tensor) -> np.ndarray:
    return rows.view(torch.uint8).numpy()


def checked(value: Any, name: str, *shape: int | None) -> torch.Tensor:
    """None in `shape` is any size."""
    got = list(value.shape) if isinstance(value, torch.Tensor) else None
    sizes = zip(got or (), shape, strict=False)
    if got is None or len(got) != len(shape) or any(b not in (a, None) for a, b in sizes):
        wanted = ", ".join("n" if size is None else str(size) for size in shape)
        raise invalid(f"the talker takes a thinker's chunks: {name} must be [{wanted}], got {got}")
    return value
