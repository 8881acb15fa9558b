"""GPU memory for one link, shared through CUDA IPC, so that large tensors never touch the host.

The consumer copies each tensor out before its stage sees it. That takes a fraction of a
millisecond, and what a stage holds is then its own, whatever becomes of the producer.
"""

from __future__ import annotations

import asyncio
import ctypes
import sys
import time
import weakref
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

from stagemesh.limits import MIB
from stagemesh.v1.stage_pb2 import CudaOffer
from stagemesh.wire.memory.pool import POOL_BYTES, Blocks, check_bounds
from stagemesh.wire.tensors import is_on_gpu, torch_bytes

# Below this, a trip through the host is quicker than two processes taking turns on the GPU.
_WORTH_BYTES = 1 * MIB
_LAZY_PEER_ACCESS = 1
# A copy on an idle GPU is over sooner than a thread can be woken to wait for it.
_POLL_SECONDS = 0.001


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


def is_worth_it(tensor: Any) -> bool:
    return is_on_gpu(tensor) and tensor.nbytes >= _WORTH_BYTES


@cache
def _library() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    """The driver, and the context that torch uses on the stage's first GPU."""
    library, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if status := library.cuInit(0) or library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
        raise OSError(f"there is no GPU here (CUDA error {status})")
    return library, context


def _driver(function: str, *args: Any) -> None:
    # Not torch's allocator: its IPC counts references in files that a killed process leaks.
    library, context = _library()
    if status := library.cuCtxSetCurrent(context) or getattr(library, function)(*args):
        raise OSError(f"{function} failed with CUDA error {status}")


class _Memory:
    """Device memory as a torch tensor. `undo` is the driver's function that gives it up."""

    def __init__(self, pointer: ctypes.c_uint64, size: int, undo: str) -> None:
        self._give_up = weakref.finalize(self, _give_up, undo, pointer)
        self._give_up.atexit = False
        array = {"shape": (size,), "typestr": "|u1", "data": (pointer.value, False), "version": 2}
        self.bytes = sys.modules["torch"].as_tensor(SimpleNamespace(__cuda_array_interface__=array))

    def close(self) -> None:
        """Now, and not when the last reference goes. It may wait for the GPU."""
        del self.bytes
        self._give_up()


def _give_up(undo: str, pointer: ctypes.c_uint64) -> None:
    _driver("cuStreamSynchronize", None)  # A copy whose request was cancelled may still be running.
    _driver(undo, pointer)


async def copies_done() -> None:
    """Waits for the copies that `write` and `copy_out` have started."""
    event = sys.modules["torch"].cuda.current_stream().record_event()
    deadline = time.monotonic() + _POLL_SECONDS
    while not event.query():
        if time.monotonic() > deadline:
            return await asyncio.to_thread(event.synchronize)
        await asyncio.sleep(0)


class CudaPool(Blocks):
    """The producer's side. Raises OSError when the GPU has no room for it."""

    transport = "cuda_ipc"

    def __init__(self) -> None:
        super().__init__()
        pointer, handle = ctypes.c_uint64(), _Handle()
        _driver("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(POOL_BYTES))
        self._memory = _Memory(pointer, POOL_BYTES, "cuMemFree_v2")
        _driver("cuIpcGetMemHandle", ctypes.byref(handle), pointer)
        self.offer = CudaOffer(handle=bytes(handle))
        self.close = self._memory.close

    def write(self, offset: int, tensor: Any) -> None:
        self._memory.bytes[offset : offset + tensor.nbytes].copy_(torch_bytes(tensor))


class PeerCudaPool:
    """The consumer's side. Raises OSError or ValueError when the offer cannot be opened here."""

    def __init__(self, offer: CudaOffer, on_release: Callable[[int], None]) -> None:
        pointer, size = ctypes.c_uint64(), ctypes.c_size_t()
        handle = _Handle.from_buffer_copy(offer.handle)
        _driver("cuIpcOpenMemHandle_v2", ctypes.byref(pointer), handle, _LAZY_PEER_ACCESS)
        # The driver's word on the size, not the peer's.
        _driver("cuMemGetAddressRange_v2", None, ctypes.byref(size), pointer)
        self._memory = _Memory(pointer, size.value, "cuIpcCloseMemHandle")
        self.close = self._memory.close
        self._on_release = on_release

    def view(self, offset: int, size: int) -> CudaBlock:
        check_bounds(offset, size, len(self._memory.bytes))
        block = CudaBlock(self._memory, offset, size)
        weakref.finalize(block, self._on_release, offset).atexit = False
        return block


class CudaBlock:
    """A tensor's bytes that are still in the producer's memory."""

    def __init__(self, memory: _Memory, offset: int, size: int) -> None:
        self._memory = memory
        self._span = slice(offset, offset + size)

    def __len__(self) -> int:
        return self._span.stop - self._span.start

    def copy_out(self) -> Any:
        return self._memory.bytes[self._span].to("cuda", copy=True)
