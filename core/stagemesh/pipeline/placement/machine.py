"""The GPUs and cores that this process may use."""

from __future__ import annotations

import ctypes
import math
import os
import subprocess
import sys
from pathlib import Path

from stagemesh.pipeline.errors import PipelineError

_DRIVER = "libcuda.so.1"
_DRIVER_TIMEOUT_S = 60
_COUNT_GPUS = f"""
import ctypes
cuda, count = ctypes.CDLL({_DRIVER!r}), ctypes.c_int()
failed = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
print(0 if failed else count.value)
"""


def visible_gpus() -> list[str]:
    """What to put in CUDA_VISIBLE_DEVICES to select each visible GPU: an index or a UUID."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [str(index) for index in range(gpu_count())]
    # CUDA stops at the first entry that it does not know, and so does its count.
    return [entry.strip() for entry in listed.split(",")][: gpu_count()] if listed else []


def gpu_count() -> int:
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return 0
    # In a child, since CUDA reads CUDA_VISIBLE_DEVICES once and this process may yet set it.
    command = [sys.executable, "-I", "-S", "-c", _COUNT_GPUS]
    try:
        return int(subprocess.check_output(command, timeout=_DRIVER_TIMEOUT_S))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise PipelineError(
            f"the NVIDIA driver did not say how many GPUs there are ({type(error).__name__});"
            ' set CUDA_VISIBLE_DEVICES="" to run without them'
        ) from error


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Rounded down: threads that outrun a quota are all stopped until its next period.
    return max(1, math.floor(min([cores or 1, *_quotas(root)])))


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
        return path.read_text()
    except OSError:
        return ""
