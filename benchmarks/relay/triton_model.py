"""The model.py of each of Triton's three Python models."""

import asyncio
import threading

import numpy as np
import triton_python_backend_utils as triton
from benchmarks.relay.workload import make_tensor, next_token, read_tensor


def respond(array):
    return triton.InferenceResponse([triton.Tensor("OUT", array)])


def given(request):
    return triton.get_input_tensor_by_name(request, "IN").as_numpy()


class Source:
    def initialize(self, _):
        # A loop of its own: the backend's `async def execute` loses track of quick requests.
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def execute(self, requests):
        for request in requests:
            work = self.produce(request.get_response_sender(), *given(request)[0].tolist())
            asyncio.run_coroutine_threadsafe(work, self.loop)

    async def produce(self, sender, count, start_ns, interval_ns, size):
        final = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
        if size:
            sender.send(respond(make_tensor(size)[None]), final)
        for index in range(count):
            token = await next_token(index, start_ns / 1e9, interval_ns / 1e9)
            sender.send(respond(np.array([[token]])), final if index == count - 1 else 0)


class Middle:
    def execute(self, requests):
        return [respond(given(request)) for request in requests]


class Last:
    def execute(self, requests):
        arrays = map(given, requests)
        return [respond(a if a.size == 1 else np.array([[read_tensor(a[0])]])) for a in arrays]
