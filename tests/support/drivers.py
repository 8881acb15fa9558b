"""A pretended NVIDIA driver, and checkpoints that only pretend to be large."""

import json
import os
import shutil
import subprocess
import sys

import pytest

GIB = 1 << 30
_MEMORY = """
int cuDeviceGet(int *gpu, int index) { *gpu = index; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int gpu) { return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuMemGetInfo_v2(long *free, long *total) { *free = FREE; *total = TOTAL; return 0; }
"""
# Its CUDA is 11.4, older than any that our torch is built for.
_DRIVER = """
int cuInit(int flags) { return STATUS; }
int cuDeviceGetCount(int *count) { *count = GPUS; return 0; }
int cuDriverGetVersion(int *version) { *version = 11040; return 0; }
int cuGetErrorString(int code, char **words) { *words = "a pretended fault"; return 0; }
"""


def with_driver(folder, status=0, gpus=1, gib=None, free_gib=None):
    """An environment in which `cuInit` returns `status`. With `gib`, each GPU has that size."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs cc on Linux")
    sizes = {"TOTAL": (gib or 0) * GIB, "FREE": (free_gib or gib or 0) * GIB}
    values = [f"-D{k}={v}" for k, v in {"STATUS": status, "GPUS": gpus, **sizes}.items()]
    build = ["cc", "-shared", "-fPIC", *values, "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=_DRIVER + _MEMORY * bool(gib), text=True, check=True)
    env = os.environ | {"LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"}
    env.pop("CUDA_VISIBLE_DEVICES", None)
    return env


def headers(folder, dtype="BF16", file="model.safetensors", **gib):
    """A checkpoint with one tensor of each name and size, of which only the header is written."""
    width, tensors = {"BF16": 2, "F32": 4, "U8": 1}[dtype], {"__metadata__": {"format": "pt"}}
    for name, size in gib.items():
        count = int(size * GIB) // width
        entry = {"dtype": dtype, "shape": [count], "data_offsets": [0, count * width]}
        tensors[f"{name}.weight"] = entry
    text = json.dumps(tensors).encode()
    folder.mkdir(exist_ok=True, parents=True)
    (folder / file).write_bytes(len(text).to_bytes(8, "little") + text)
    return str(folder)
