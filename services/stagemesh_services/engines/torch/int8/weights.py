"""A model's linear layers in 8 bits, in a file that onnxruntime reads piece by piece.

The file also has what the model gave for a trial in float32. Making both is most of a start, so
the file is kept. Its name stands for all that it was made from, and it ends in a sum of itself.
"""

from __future__ import annotations

import hashlib
import logging
import os
import secrets
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import pad

from stagemesh.limits import MIB
from stagemesh_services.engines.torch.int8.graph import Graph

logger = logging.getLogger(__name__)

# Each block of weights, and of inputs, has a scale. Inputs have a few huge channels, and one of
# those costs the rest of its block their precision: 128 is faster, but changes twice the tokens.
_BLOCK = 32
# Raise it when the same weights would give another file.
_FORMAT = 1
# Weights are rounded this many at a time, which stay in a core's cache.
_AT_ONCE = 1 << 17
_PAGE = 4096
# A smaller file is made in no time.
_WORTH_KEEPING = 32 * MIB
_UNUSED_SECONDS, _DRAFT_SECONDS = 30 * 86400, 3600


class Weights:
    """Says where each layer will be, before anything has been rounded."""

    def __init__(self, model: Any, trial: Tensor) -> None:
        self.name = _name(model, trial)
        # For each matrix, where its levels and its scales start.
        self._places: dict[Tensor, tuple[int, int]] = {}
        self._end = 0
        for weight in dict.fromkeys(x.weight for x in model.modules() if isinstance(x, nn.Linear)):
            blocks = len(weight) * -(-weight.shape[1] // _BLOCK)
            self._places[weight] = self._take(blocks * _BLOCK), self._take(blocks * 4)

    def add_linear(self, graph: Graph, rows: str, weight: Tensor, bias: Tensor | None) -> str:
        if weight not in self._places or not weight.is_floating_point():
            raise NotImplementedError("it has matrices outside plain linear layers, as experts do")
        (outputs, inputs), (levels_at, scales_at) = weight.shape, self._places[weight]
        blocks = -(-inputs // _BLOCK)
        levels = graph.stored("uint8", (outputs, blocks, _BLOCK), self.name, levels_at)
        scales = graph.stored("float32", (outputs * blocks,), self.name, scales_at)
        # Level 4 rounds the inputs too, and so multiplies integers.
        how = {"K": inputs, "N": outputs, "bits": 8, "block_size": _BLOCK, "accuracy_level": 4}
        made = graph.add("com.microsoft.MatMulNBits", rows, levels, scales, **how)
        return made if bias is None else graph.add("Add", made, graph.constant(bias.float()))

    @contextmanager
    def opened(self, run_trial: Callable[[], Tensor]) -> Iterator[tuple[Path, Tensor]]:
        """The file's folder, and the trial's numbers in one line. An error inside discards it."""
        with tempfile.TemporaryDirectory(prefix="stagemesh-") as scratch:
            path = self._kept(run_trial) if self._end >= _WORTH_KEEPING else None
            if path is None:
                self._write(path := Path(scratch, self.name), run_trial())
            try:
                numbers = np.fromfile(path, np.float32, offset=self._end)[:-2]
                yield path.parent, torch.from_numpy(numbers)
            except Exception:
                with suppress(OSError):
                    path.unlink()
                raise

    def _kept(self, run_trial: Callable[[], Tensor]) -> Path | None:
        try:
            home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
            path = Path(home, "stagemesh", "int8", self.name)
            if not _is_whole(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                _remove_unused(path.parent)
                self._write(path, run_trial())
        except (OSError, RuntimeError) as error:  # The second is for a user with no home.
            logger.info("the 8-bit weights cannot be kept for the next start: %s", error)
            return None
        with suppress(OSError):
            os.utime(path)
        return path

    def _write(self, path: Path, numbers: Tensor) -> None:
        """Under another name until it is whole, since another start may be writing it too."""
        draft = path.with_suffix(f".{secrets.token_hex(8)}.draft")
        try:
            with draft.open("wb") as file:
                total = 0
                for at, array in self._parts(numbers):
                    file.seek(at)
                    file.write(array.data)
                    total += _sum(array)
                file.write(_ending(total, file.tell()))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _parts(self, numbers: Tensor) -> Iterator[tuple[int, np.ndarray]]:
        for weight, (levels_at, scales_at) in self._places.items():
            for rows in weight.split(max(1, _AT_ONCE // weight.shape[1])):
                levels, scales = _rounded(rows)
                yield from ((levels_at, levels), (scales_at, scales))
                levels_at, scales_at = levels_at + levels.nbytes, scales_at + scales.nbytes
        yield self._end, numbers.flatten().numpy()

    def _take(self, size: int) -> int:
        start, self._end = self._end, self._end + size + -size % _PAGE
        return start


def _rounded(rows: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Levels around 128, and the scale of each block."""
    blocks = pad(rows.float(), (0, -rows.shape[1] % _BLOCK)).reshape(-1, _BLOCK)
    scales = blocks.abs().amax(1, keepdim=True).clamp_(min=1e-30).div_(127)
    return (blocks / scales).add_(128.5).numpy().astype(np.uint8), scales.numpy()


def _name(model: Any, trial: Tensor) -> str:
    code = _FORMAT, transformers.__version__, type(model).__qualname__
    digest = hashlib.sha256(repr((code, model.config.to_json_string(), trial.tolist())).encode())
    for name, weight in model.named_parameters():
        digest.update(repr((name, weight.shape, weight.dtype)).encode())
        raw = weight.detach().contiguous().view(-1).view(torch.uint8).numpy()
        # Hashing it all would take as long as rounding it. Sums along both sides of a table
        # show a change too, also one that only moves numbers about.
        whole = len(raw) - len(raw) % _PAGE
        table = raw[:whole].view(np.uint64).reshape(-1, _PAGE // 8)
        for part in (table.sum(0), table.sum(1), raw[whole:]):
            digest.update(part.data)
    return digest.hexdigest()[:32]


def _is_whole(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            size, total = path.stat().st_size - 8, 0
            for start in range(0, size, MIB):
                total += _sum(np.frombuffer(file.read(min(MIB, size - start)), np.uint32))
            return file.read() == _ending(total, size)
    except (OSError, ValueError):
        return False


def _ending(total: int, size: int) -> bytes:
    return struct.pack("<II", total % 2**32, size % 2**32)


def _sum(array: np.ndarray) -> int:
    return int(array.view(np.uint32).sum(dtype=np.uint32))


def _remove_unused(folder: Path) -> None:
    """Also the drafts of starts that were killed."""
    for path in folder.iterdir():
        limit = _DRAFT_SECONDS if path.suffix == ".draft" else _UNUSED_SECONDS
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > limit:
                path.unlink()
