"""From a conversation's text and media to the thinker's prompt."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from stagemesh import ModelPlugin, invalid
from stagemesh.plugin import Batch, PluginRequest, Sharing
from stagemesh_services.kit import Prompt

# A name that is unlikely in the data which a client sends to its own plugin.
PICTURES = "qwen3_omni.pictures"
# Work on fewer rows than this costs an event loop less than a trip to a thread and back.
FEW_ROWS = 512
# More rows than a frame is wide. The talker's positions may be a client's.
_MOST_BEHIND = 1024


class Prepared(NamedTuple):
    """One sound or picture as its encoder takes it, and how many rows it will make."""

    tensors: tuple[torch.Tensor, ...]
    rows: int
    # A picture's height and width in rows.
    grid: tuple[int, int] = (0, 0)


@dataclass(frozen=True, eq=False)
class Media:
    """One sound, picture or clip, as the rows that stand for it."""

    rows: torch.Tensor
    # Of what is seen: each row's time, height and width from its start, and what it adds after
    # each of the first layers.
    places: np.ndarray | None = None
    deepstack: torch.Tensor | None = None
    # Of the medium, and of any settings that changed its rows.
    digest: bytes = b""
    # Of a clip with its sound: which of the rows are heard.
    is_heard: np.ndarray | None = None

    @property
    def span(self) -> int:
        """How far the positions move on. Of frames and sound, only the last to end counts."""
        if self.places is None:
            return len(self.rows)
        if self.is_heard is None:
            return int(self.places.max()) + 1
        last_change = np.flatnonzero(np.diff(self.is_heard))[-1]
        return int(self.places[last_change + 1 :].max()) + 1

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + (0 if self.deepstack is None else self.deepstack.nbytes)

    @cached_property
    def keys(self) -> list[bytes]:
        return [b"%b%d" % (self.digest, row) for row in range(len(self.rows))]


Pieces = list[int | Media]


def placed(pieces: Pieces) -> Iterator[tuple[int, Media]]:
    """The media, each after the number of its first row."""
    extra = 0
    for index, piece in enumerate(pieces):
        if isinstance(piece, Media):
            yield index + extra, piece
            extra += len(piece.rows) - 1


def length(pieces: Pieces) -> int:
    return len(pieces) + sum(len(media.rows) - 1 for _, media in placed(pieces))


def positions(pieces: Pieces, count: int = 0) -> np.ndarray:
    """Time, height and width of each row up to the last picture's end, or of `count` rows."""
    parts, row, at = [], 0, 0
    for start, media in placed(pieces):
        if media.places is not None:
            parts.append(_line(at, start - row))
            at += start - row
            parts.append(at + media.places)
            row, at = start + len(media.rows), at + media.span
    return np.concatenate([*parts, _line(at, count - row)])


def caught_up(given: np.ndarray) -> list[list[int]]:
    """Positions that end below their largest, as after a clip's sound, go on until they reach it.

    An engine counts on from the largest, and transformers from the last.
    """
    if not len(given):
        return []
    last = given[-1].max()
    behind = min(given.max() - last, _MOST_BEHIND)
    return np.concatenate([given, _line(last + 1, behind)]).tolist()


def talker_positions(pieces: Pieces) -> np.ndarray:
    """transformers' talker counts a clip with its sound as a sound, unless a picture follows."""
    plain, has_later_picture = list(pieces), False
    for at, media in reversed(list(enumerate(pieces))):
        if isinstance(media, Media) and media.is_heard is None:
            has_later_picture |= media.places is not None
        elif isinstance(media, Media) and not has_later_picture:
            plain[at] = Media(media.rows)
    return positions(plain, length(pieces))


def grid_places(grid: tuple[int, int], count: int = 1, step: int = 0) -> np.ndarray:
    """Those of `count` pictures of that height and width in rows, each `step` after the last."""
    return np.indices((count, *grid)).reshape(3, -1).T * (step, 1, 1)


def _line(first: int, count: int) -> np.ndarray:
    return np.arange(first, first + count)[:, None].repeat(3, axis=1)


def prompt_of(pieces: Pieces) -> Prompt:
    media = dict(placed(pieces))
    return Prompt.of(
        (each if isinstance(each, int) else each.rows for each in pieces),
        keys=list(chain.from_iterable(each.keys for each in media.values())),
        positions=caught_up(positions(pieces)),
        data={PICTURES: {at: m.deepstack for at, m in media.items() if m.deepstack is not None}},
    )


class Deepstack(ModelPlugin):
    """Adds `data[PICTURES]` to the rows from their starts on, after each of the first layers.

    Every step gets a tensor for all of its rows, so one with a picture runs as any other does.
    """

    def __init__(self, embeddings: torch.Tensor, levels: int) -> None:
        self._levels, self._row = levels, embeddings[:1].clone()
        # For each slot that has pictures: the rows that each fills, and what it adds.
        self._pictures: dict[int, list[tuple[int, int, torch.Tensor]]] = {}

    def dummy_run(self, num_tokens: int) -> dict[str, Any]:
        return {"deepstack_visual_embeds": self._row.new_zeros(self._levels, *self._row.shape)}

    def on_add_request(self, slot: int, request: PluginRequest) -> None:
        if pictures := request.data.get(PICTURES):
            self._pictures[slot] = [(at, at + each.shape[1], each) for at, each in pictures.items()]

    def on_remove_request(self, slot: int) -> None:
        self._pictures.pop(slot, None)

    def sharing(self, slot: int) -> Sharing:
        return Sharing()  # The keys of a picture's rows stand for all that is made of it.

    def prepare_extra_inputs(self, batch: Batch) -> dict[str, Any]:
        added = batch.embeds.new_zeros(self._levels, *batch.embeds.shape)
        slots = zip(batch.slots, batch.rows, batch.positions, strict=True)
        for slot, rows, at in slots if self._pictures else ():
            for start, end, levels in self._pictures.get(slot, ()):
                if start < at.stop and at.start < end:
                    first, last, shift = (
                        max(start, at.start),
                        min(end, at.stop),
                        rows.start - at.start,
                    )
                    added[:, first + shift : last + shift] = levels[:, first - start : last - start]
        return {"deepstack_visual_embeds": added}


def check_room(kind: str, rows: int, room: int) -> None:
    if rows >= room:
        cause = f"the {kind} takes {rows} tokens or more, but the context has {room} left"
        hint = "; it takes fewer with a lower video_fps or video_max_pixels" * (kind == "video")
        raise invalid(cause + hint, kind)
