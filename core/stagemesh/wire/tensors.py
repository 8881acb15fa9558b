"""Tensors, NumPy or torch, to and from their bytes."""

from __future__ import annotations

import math
import re
import sys
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagemesh.errors import invalid
from stagemesh.limits import MAX_CHUNK_BYTES, MAX_TENSOR_RANK
from stagemesh.v1 import chunk_pb2

Bytes = NDArray[np.uint8]

# The protos, NumPy and torch all spell the element types alike.
_CODES = {
    name.removeprefix("D_TYPE_").lower(): code for name, code in chunk_pb2.DType.items() if code
}
_NAMES = {code: name for name, code in _CODES.items()}


@cache
def _dtype(code: int) -> np.dtype[Any]:
    if not hasattr(np, _NAMES[code]):
        import ml_dtypes  # noqa: F401 - teaches NumPy bf16 and fp8, and is slow to import
    return np.dtype(_NAMES[code])


@cache
def _element_bytes(name: str) -> int:
    """From the name, so that only whoever wants bf16 or fp8 in NumPy waits for `ml_dtypes`."""
    bits = re.search(r"\d+", name)
    return int(bits[0]) // 8 if bits else 1


def is_tensor(value: Any) -> bool:
    # Nobody can hold a torch tensor without having imported torch.
    torch = sys.modules.get("torch")
    return isinstance(value, (np.ndarray, getattr(torch, "Tensor", ())))


def write_header(tensor: Any, message: chunk_pb2.Tensor) -> None:
    if not is_tensor(tensor):
        raise TypeError(f"expected a NumPy or torch tensor, got {type(tensor).__name__}")
    name = tensor.dtype.name if isinstance(tensor, np.ndarray) else str(tensor.dtype)
    code = _CODES.get(name.removeprefix("torch."))
    if code is None:
        raise TypeError(f"a tensor of {name} cannot be sent")
    if tensor.ndim > MAX_TENSOR_RANK:
        raise ValueError(f"a tensor has rank {tensor.ndim}; the limit is {MAX_TENSOR_RANK}")
    message.dtype = code  # type: ignore[assignment]
    message.shape.extend(tensor.shape)


def to_bytes(tensor: Any) -> Bytes:
    """The elements in row-major order: a view where the layout allows, else a copy."""
    if not tensor.nbytes:
        return np.empty(0, np.uint8)
    if isinstance(tensor, np.ndarray):
        little_endian = tensor.dtype.newbyteorder("<") if tensor.dtype.byteorder == ">" else None
        return np.ascontiguousarray(tensor, little_endian).reshape(-1).view(np.uint8)
    return torch_bytes(tensor).cpu().numpy()


def torch_bytes(tensor: Any) -> Any:
    """As `to_bytes`, but left on the tensor's device."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # Not reshape(-1): that keeps the odd stride of a one-element slice, which view() refuses.
    flat = dense.as_strided((dense.numel(),), (1,))
    return flat.view(sys.modules["torch"].uint8)


def is_on_gpu(tensor: Any) -> bool:
    return getattr(tensor, "is_cuda", False)


def snapshot(tensor: Any) -> Any:
    """A copy of the tensor's bytes, on its device."""
    return torch_bytes(tensor).clone() if is_on_gpu(tensor) else np.array(to_bytes(tensor))


def check_size(message: chunk_pb2.Tensor, size: int) -> None:
    """Refuses a tensor that `size` bytes do not fill exactly. Allocates nothing."""
    if message.dtype not in _NAMES:
        raise invalid(f"a tensor has no valid dtype (got {message.dtype})")
    dtype = _NAMES[message.dtype]
    if len(message.shape) > MAX_TENSOR_RANK:
        raise invalid(f"a tensor has rank {len(message.shape)}; the limit is {MAX_TENSOR_RANK}")
    shape = list(message.shape)
    if any(length < 0 for length in shape):
        raise invalid(f"a tensor has the negative shape {shape}")
    needed = math.prod(shape) * _element_bytes(dtype)
    if needed != size:
        raise invalid(f"a {dtype} tensor of shape {shape} needs {needed} bytes but has {size}")
    # An empty tensor can still name dimensions that no array can have.
    if math.prod(filter(None, shape)) * _element_bytes(dtype) > MAX_CHUNK_BYTES:
        raise invalid(f"a tensor of shape {shape} is over the limit of {MAX_CHUNK_BYTES} bytes")


def from_bytes(message: chunk_pb2.Tensor, data: Any, as_torch: bool) -> Any:
    """A view of `data`, bytes in NumPy or on a GPU, as the tensor that `message` describes."""
    shape = tuple(message.shape)
    if not as_torch:
        return to_bytes(data).view(_dtype(message.dtype)).reshape(shape)
    import torch

    torch_dtype = getattr(torch, _NAMES[message.dtype])
    if not len(data):
        return torch.empty(shape, dtype=torch_dtype)
    return torch.as_tensor(data).view(torch_dtype).reshape(shape)
