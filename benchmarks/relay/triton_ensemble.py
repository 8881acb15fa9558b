"""Triton: an ensemble of Python models, called over one long-lived gRPC stream.

The source is decoupled, and the others batch whatever has queued.
"""

import asyncio
import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
from benchmarks.relay.processes import free_ports
from tritonclient.grpc import InferInput, aio
from tritonclient.utils import InferenceServerException

PACKAGES = Path(sysconfig.get_path("purelib"))
SERVER = PACKAGES / "pytriton/tritonserver"
COMMON = """
max_batch_size: 256
input {name: "IN" data_type: TYPE_INT64 dims: -1}
output {name: "OUT" data_type: TYPE_INT64 dims: -1}
"""
PYTHON = 'backend: "python" instance_group {kind: KIND_CPU}\n'
STEP = """step {model_name: "%s" model_version: -1
    input_map {key: "IN" value: "%s"} output_map {key: "OUT" value: "%s"}}
"""
STEPS = STEP % ("source", "IN", "a") + STEP % ("middle", "a", "b") + STEP % ("last", "b", "OUT")
MODELS = {
    "source": PYTHON + "model_transaction_policy {decoupled: true}",
    "middle": PYTHON + "dynamic_batching {}",
    "last": PYTHON + "dynamic_batching {}",
    "relay": f'platform: "ensemble" ensemble_scheduling {{{STEPS}}}',
}


def write_models(folder):
    stub = SERVER / "python_backend_stubs" / sysconfig.get_python_version()
    shutil.copytree(stub, SERVER / "backends/python", dirs_exist_ok=True)
    for name, config in MODELS.items():
        Path(folder, name, "1").mkdir(parents=True)
        Path(folder, name, "config.pbtxt").write_text(COMMON + config)
        if name != "relay":
            code = f"from benchmarks.relay.triton_model import {name.title()} as TritonPythonModel"
            Path(folder, name, "1/model.py").write_text(code)


class Client:
    def __init__(self):
        self.outbox, self.open, self.ids = asyncio.Queue(), {}, itertools.count()

    async def requests(self):
        while True:
            yield await self.outbox.get()

    async def read(self, client):
        async for result, error in client.stream_infer(self.requests()):
            if error:
                raise error
            response = result.get_response()
            take, done = self.open[response.id]
            if response.outputs:
                take(result.as_numpy("OUT")[0].tolist())
            if response.parameters["triton_final_response"].bool_param:
                del self.open[response.id]
                done.set()

    async def tokens(self, take, count, start, interval, size=0):
        ask = InferInput("IN", [1, 4], "INT64")
        ask.set_data_from_numpy(np.array([[count, int(start * 1e9), int(interval * 1e9), size]]))
        key, done = str(next(self.ids)), asyncio.Event()
        self.open[key] = take, done
        request = {"model_name": "relay", "inputs": [ask], "request_id": key}
        self.outbox.put_nowait({**request, "enable_empty_final_response": True})
        await done.wait()

    async def tensor(self, size):
        answer = []
        await self.tokens(answer.extend, 0, 0, 0, size)
        return answer[0]


async def wait_until_ready(server, client):
    while server.poll() is None:
        with contextlib.suppress(InferenceServerException):
            if await client.is_model_ready("relay"):
                return
        await asyncio.sleep(0.2)
    raise RuntimeError("tritonserver exited")


@contextlib.asynccontextmanager
async def start():
    (port,) = free_ports(1)
    env = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": f"{PACKAGES}:{os.environ['PYTHONPATH']}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }
    with tempfile.TemporaryDirectory() as folder:
        write_models(folder)
        flags = [f"--model-repository={folder}", f"--backend-directory={SERVER}/backends"]
        flags += ["--grpc-address=127.0.0.1", f"--grpc-port={port}"]
        flags += ["--allow-http=false", "--allow-metrics=false"]
        # Room for the tensor from the start, since growing the region is slow.
        flags += [f"--backend-config=python,shm-default-byte-size={128 << 20}"]
        with subprocess.Popen([SERVER / "bin/tritonserver", *flags], env=env) as server:
            try:
                connection = aio.InferenceServerClient(f"127.0.0.1:{port}")
                async with connection, asyncio.TaskGroup() as tasks:
                    await wait_until_ready(server, connection)
                    client = Client()
                    reading = tasks.create_task(client.read(connection))
                    yield client
                    reading.cancel()
            finally:
                server.terminate()
