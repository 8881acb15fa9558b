"""Finds that this process's CUDA context is broken, after which its every call on the GPU fails.

It asks the driver, so it holds for any framework and needs no guess from an error's text.
"""

from __future__ import annotations

import asyncio
import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

from stagemesh_services.worker.watchdog import BreakdownError

# From cuda.h: the errors that only a new process is rid of. Running out of memory is not one.
_FATAL = {
    214: "an uncorrectable ECC error",
    220: "an uncorrectable NVLink error",
    226: "a contained hardware error",
    700: "an illegal memory access",
    702: "a kernel's timeout",
    710: "a device-side assert",
    714: "a hardware stack error",
    715: "an illegal instruction",
    716: "a misaligned address",
    717: "an invalid address space",
    718: "an invalid program counter",
    719: "a failed launch",
}
_RELAXED_CAPTURE_MODE = 2
_REST_SECONDS = 0.1


async def watch_gpu_context(failed: asyncio.Event) -> None:
    """Looks whenever a request has `failed`. Ends only by raising BreakdownError."""
    thread = ThreadPoolExecutor(1, "gpu-context")
    while True:
        await failed.wait()
        failed.clear()
        if driver := _loaded_driver():
            code = await asyncio.wrap_future(thread.submit(_fatal_error, driver))
            if code:
                raise BreakdownError(f"its GPU context is broken by {_FATAL[code]} (CUDA {code})")
        await asyncio.sleep(_REST_SECONDS)


def _loaded_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None


def _fatal_error(driver: ctypes.CDLL) -> int:
    """Or 0. It makes no context and waits for no kernel. The driver gives 0 on success."""
    count, device, flags, is_active = (ctypes.c_int() for _ in range(4))
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    ref = ctypes.byref
    # So that nothing here can spoil a graph that another thread is capturing.
    driver.cuThreadExchangeStreamCaptureMode(ref(ctypes.c_int(_RELAXED_CAPTURE_MODE)))
    codes = [driver.cuDeviceGetCount(ref(count))]
    for index in range(count.value):
        code = driver.cuDeviceGet(ref(device), index)
        code = code or driver.cuDevicePrimaryCtxGetState(device, ref(flags), ref(is_active))
        if not code and is_active.value:
            code = driver.cuDevicePrimaryCtxRetain(ref(context), device)
            if not code:
                code = driver.cuCtxSetCurrent(context)
                code = code or driver.cuMemGetInfo_v2(ref(free), ref(total))
                driver.cuCtxSetCurrent(None)
                driver.cuDevicePrimaryCtxRelease_v2(device)
        codes.append(code)
    return next((code for code in codes if code in _FATAL), 0)
