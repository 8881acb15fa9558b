"""Compares two streams of chunks field by field, however each was cut into chunks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stagemesh.chunk import CONTENT_FIELDS, Chunk
from stagemesh.media import Audio, Image
from stagemesh.wire import codec
from stagemesh_services.verify import Tolerance

_EXCERPT = 40


class Outcome(NamedTuple):
    matches: bool
    detail: str


def fields(chunks: list[Chunk]) -> dict[str, list[Any]]:
    """The values that each field had, in order. The keys of `data` are fields of their own."""
    values = defaultdict(list)
    for chunk in chunks:
        chunk = codec.decode(codec.encode(chunk))  # as a client sees it: NumPy, lists, Audio
        for name in CONTENT_FIELDS:
            value = getattr(chunk, name)
            if name == "data":
                for key, item in value.items():
                    values[f"data.{key}"].append(item)
            elif isinstance(value, np.ndarray) or value:
                values[name].append(value)
    return dict(values)


def compare(got: list[Any], expected: list[Any], tolerance: Tolerance) -> Outcome:
    if not got or not expected:
        side = "mesh" if got else "reference"
        return Outcome(False, f"only the {side} has it: {_joined(got or expected)!r:.{_EXCERPT}}")
    return _compare(_joined(got), _joined(expected), tolerance)


def _joined(values: list[Any]) -> Any:
    first = values[0]
    if any(type(value) is not type(first) for value in values):
        return values
    if isinstance(first, str | bytes):
        return first[:0].join(values)
    if isinstance(first, list):
        return [item for value in values for item in value]
    if isinstance(first, np.ndarray) and len({(v.ndim > 0, v.shape[1:]) for v in values}) == 1:
        return np.concatenate(values) if first.ndim else np.stack(values)
    if isinstance(first, Audio) and len({(v.file, v.sample_rate, v.channels) for v in values}) == 1:
        pcm = b"".join(value.pcm for value in values)
        joined = Audio(pcm=pcm, sample_rate=first.sample_rate, channels=first.channels)
        return values if first.file else joined
    return values if len(values) > 1 else first


def _compare(got: Any, expected: Any, tolerance: Tolerance) -> Outcome:
    if type(got) is not type(expected):
        return _differs(got, expected)
    if isinstance(got, str | bytes):
        return _text(got, expected)
    if isinstance(got, list):
        return _items(got, expected, tolerance)
    if isinstance(got, dict):
        if got.keys() != expected.keys():
            return _differs(sorted(got), sorted(expected), "keys")
        for key in got:
            if not (outcome := _compare(got[key], expected[key], tolerance)).matches:
                return Outcome(False, f"{key}: {outcome.detail}")
        return Outcome(True, f"{len(got)} keys")
    if isinstance(got, np.ndarray | float):
        return _tensor(np.asarray(got), np.asarray(expected), tolerance.tensor)
    if isinstance(got, Audio):
        return _audio(got, expected, tolerance.audio)
    if isinstance(got, Image):
        return _image(got, expected, tolerance.image)
    return Outcome(True, repr(got)) if got == expected else _differs(got, expected)


def _differs(got: Any, expected: Any, what: str = "") -> Outcome:
    both = f"mesh {got!r:.{_EXCERPT + 10}}, reference {expected!r:.{_EXCERPT + 10}}"
    return Outcome(False, f"{what}: {both}" if what else both)


def _text(got: Sequence[Any], expected: Sequence[Any]) -> Outcome:
    if got == expected:
        return Outcome(True, f"{got[:_EXCERPT]!r}{'...' if len(got) > _EXCERPT else ''}")
    shared = min(len(got), len(expected))
    at = next((at for at in range(shared) if got[at] != expected[at]), shared)
    return _differs(got[at : at + _EXCERPT], expected[at : at + _EXCERPT], f"from offset {at}")


def _items(got: list[Any], expected: list[Any], tolerance: Tolerance) -> Outcome:
    for at, pair in enumerate(zip(got, expected, strict=False)):
        if not (outcome := _compare(*pair, tolerance)).matches:
            return Outcome(False, f"item {at}: {outcome.detail}")
    if len(got) != len(expected):
        return _differs(len(got), len(expected), "length")
    return Outcome(True, f"{len(got)} items")


def _tensor(got: np.ndarray, expected: np.ndarray, share: float) -> Outcome:
    if expected.dtype.kind in "iub":
        if got.shape == expected.shape and (wrong := np.count_nonzero(got != expected)):
            return Outcome(False, f"{wrong} of {got.size} values differ")
        return _within(got, expected, 0)
    sizes = np.abs(_widened(expected))
    return _within(got, expected, share * sizes[np.isfinite(sizes)].max(initial=0))


def _within(got: np.ndarray, expected: np.ndarray, limit: float) -> Outcome:
    if got.shape != expected.shape:
        return _differs(list(got.shape), list(expected.shape), "shape")
    got, expected = _widened(got), _widened(expected)
    # Infinities and NaNs agree only with their like. Any other makes `largest` fail the limit.
    unequal = (got != expected) & ~(np.isnan(got) & np.isnan(expected))
    largest = float(np.abs(got[unequal] - expected[unequal]).max(initial=0))
    detail = f"{list(got.shape)}, largest difference {largest:.3g}, tolerance {limit:.3g}"
    return Outcome(largest <= float(limit), detail)


def _widened(values: np.ndarray) -> np.ndarray:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _audio(got: Audio, expected: Audio, limit: float) -> Outcome:
    if got.file or expected.file:
        return _text(got.file, expected.file)
    if got.sample_rate != expected.sample_rate:
        return _differs(got.sample_rate, expected.sample_rate, "sample rate")
    return _within(got.samples(), expected.samples(), limit)


def _image(got: Image, expected: Image, limit: float) -> Outcome:
    if got.data == expected.data:
        return Outcome(True, f"the same {len(got.data)} bytes")
    try:
        from stagemesh_services.media.images import decode_image  # the base install has no Pillow
    except ImportError:
        return _text(got.data, expected.data)
    return _within(np.asarray(decode_image(got)), np.asarray(decode_image(expected)), limit)
