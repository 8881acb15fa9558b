"""The memory of a worker's GPUs, as the driver's own library tells it.

torch would not do: a worker may not have it, and vLLM allocates in another process.
"""

from __future__ import annotations

import ctypes
import logging
import math
import os
from functools import partial

from stagemesh.telemetry import metrics

log = logging.getLogger(__name__)


class _Memory(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_ulonglong) for name in ("total", "free", "used"))


def watch_gpu_memory() -> None:
    """Sets up the gauges of each visible GPU. The library's functions return 0 on success."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError as error:
        return log.warning("GPU memory is not measured: %s", error)
    for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(","):
        handle, uuid = ctypes.c_void_p(), ctypes.create_string_buffer(96)
        if gpu.isdecimal():
            find = partial(nvml.nvmlDeviceGetHandleByIndex_v2, int(gpu))
        else:
            find = partial(nvml.nvmlDeviceGetHandleByUUID, gpu.encode())
        if code := (
            nvml.nvmlInit_v2()
            or find(ctypes.byref(handle))
            or nvml.nvmlDeviceGetUUID(handle, uuid, len(uuid))
        ):
            log.warning("the memory of GPU %s is not measured: NVML error %d", gpu, code)
            continue
        for field, gauge in (("used", metrics.GPU_USED), ("total", metrics.GPU_TOTAL)):
            gauge.labels(uuid.value.decode()).set_function(partial(_read, nvml, handle, field))


def _read(nvml: ctypes.CDLL, handle: ctypes.c_void_p, field: str) -> float:
    memory = _Memory()
    failed = nvml.nvmlDeviceGetMemoryInfo(handle, ctypes.byref(memory))
    return math.nan if failed else getattr(memory, field)
