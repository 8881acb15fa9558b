"""The GPUs and cores that this process may use."""

from __future__ import annotations

import ctypes
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from stagemesh.pipeline.errors import PipelineError

_DRIVER = "libcuda.so.1"
_DRIVER_TIMEOUT_S = 60
_COUNT_GPUS = f"""
import ctypes
cuda, count = ctypes.CDLL({_DRIVER!r}), ctypes.c_int()
failed = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
print(0 if failed else count.value)
"""
_START = f"""
import ctypes
cuda, words = ctypes.CDLL({_DRIVER!r}), ctypes.c_char_p()
if (code := cuda.cuInit(0)) and hasattr(cuda, "cuGetErrorString"):
    cuda.cuGetErrorString(code, ctypes.byref(words))
print(code, (words.value or b"unknown").decode())
"""
_MEASURE = f"""
import ctypes
from ctypes import byref
cuda, gpu, context = ctypes.CDLL({_DRIVER!r}), ctypes.c_int(), ctypes.c_void_p()
free, total = ctypes.c_size_t(), ctypes.c_size_t()
failed = (
    cuda.cuInit(0)
    or cuda.cuDeviceGet(byref(gpu), 0)
    or cuda.cuDevicePrimaryCtxRetain(byref(context), gpu)
    or cuda.cuCtxSetCurrent(context)
    or cuda.cuMemGetInfo_v2(byref(free), byref(total))
)
failed or print(free.value, total.value)
"""
# What starting the driver gives when all is well, with a toolkit's stub, and with no GPU.
_NO_FAULT = ("0", "34", "100")


class Card(NamedTuple):
    """A GPU's memory, in bytes."""

    free: int
    total: int


def visible_gpus() -> list[str]:
    """What to put in CUDA_VISIBLE_DEVICES to select each visible GPU: an index or a UUID."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [str(index) for index in range(gpu_count())]
    # CUDA stops at the first entry that it does not know, and so does its count.
    return [entry.strip() for entry in listed.split(",")][: gpu_count()] if listed else []


def gpu_count() -> int:
    try:
        return int(_ask_driver(_COUNT_GPUS) or 0)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise PipelineError(
            f"the NVIDIA driver did not say how many GPUs there are ({type(error).__name__});"
            ' set CUDA_VISIBLE_DEVICES="" to run without them'
        ) from error


def driver_fault() -> str:
    """Why no GPU is visible, if that is because the driver is there and does not start."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return ""
    code, _, words = (_ask_driver(_START) or "0").strip().partition(" ")
    return "" if code in _NO_FAULT else f"the NVIDIA driver does not start: {words} (error {code})"


def card(gpu: str) -> Card | None:
    """For one of `visible_gpus`. None if the driver does not say."""
    try:
        free, total = map(int, _ask_driver(_MEASURE, CUDA_VISIBLE_DEVICES=gpu).split())
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return Card(free, total)


def _ask_driver(program: str, **env: str) -> str:
    """What the program prints, or nothing where there is no driver."""
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return ""
    # In a child, since CUDA reads CUDA_VISIBLE_DEVICES once and this process may yet set it.
    return subprocess.check_output(
        [sys.executable, "-I", "-S", "-c", program],
        env=os.environ | env,
        stderr=subprocess.DEVNULL,
        encoding="utf-8",
        timeout=_DRIVER_TIMEOUT_S,
    )


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Rounded down: threads that outrun a quota are all stopped until its next period.
    return max(1, math.floor(min([cores or 1, *_quotas(root)])))


def physical_cores(root: Path = Path("/")) -> int:
    """Those on which this process may run. Two threads of one core compute no faster than one."""
    if not hasattr(os, "sched_getaffinity"):
        # On a Mac, about half are second threads or slow cores.
        return (os.cpu_count() or 1) // 2 or 1
    cpus = root / "sys/devices/system/cpu"
    allowed = os.sched_getaffinity(0)
    return len({_read(cpus / f"cpu{n}/topology/thread_siblings_list") or n for n in allowed})


def _quotas(root: Path) -> list[float]:
    """The CPU quotas, in cores, of this process's control groups and those above them."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        below = Path(group.lstrip("/"))
        for folder in (mount / each for each in (below, *below.parents)):
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = " ".join(_read(folder / name) for name in names).split()
            if len(words) == 2 and all(word.isdigit() for word in words):
                quotas.append(int(words[0]) / int(words[1]))
    return quotas


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
