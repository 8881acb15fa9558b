"""SGLang-Omni: three `stream_to` stages, with the client inside the coordinator.

It refuses a large stream chunk between CPU stages, so the tensor is the request's payload, which
takes its shared-memory relay along the same stages.
"""

import asyncio
import contextlib
import itertools
import queue
import tempfile
import threading

import torch
from benchmarks.relay.workload import make_tensor, next_token, read_tensor
from sglang_omni.config.schema import EndpointsConfig, PipelineConfig, StageConfig
from sglang_omni.pipeline.mp_runner import MultiProcessPipelineRunner
from sglang_omni.proto import OmniRequest, StreamMessage
from sglang_omni.scheduling.message import IncomingMessage, OutgoingMessage


class Middle:
    """A scheduler. Its stage calls `start` on a thread of its own."""

    def __init__(self):
        self.inbox, self.outbox = queue.Queue(), queue.Queue()
        self.ending = {}

    def start(self):
        while (message := self.inbox.get()).type != "wakeup":
            self.handle(message.request_id, message)

    def handle(self, key, message):
        if message.type == "stream_chunk":
            self.outbox.put(OutgoingMessage(key, "stream", self.token(message.data.data)))
            return
        # A request ends once both its payload and the end of its stream are here.
        ending = self.ending.setdefault(key, {})
        ending[message.type] = message.data
        if len(ending) == 2:
            self.outbox.put(
                OutgoingMessage(key, "result", self.result(self.ending.pop(key)["new_request"]))
            )

    def token(self, tensor):
        return tensor

    def result(self, payload):
        return payload

    def stop(self):
        self.inbox.put(IncomingMessage("", "wakeup"))

    def abort(self, key):
        self.ending.pop(key, None)

    def warm_up_serving_thread(self):
        pass


class Last(Middle):
    def token(self, tensor):
        return {"ids": tensor.tolist()}

    def result(self, payload):
        if "tensor" in payload.data:
            payload.data = {"nanoseconds": read_tensor(payload.data["tensor"].numpy())}
        return payload


class Source(Middle):
    def warm_up_serving_thread(self):
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def handle(self, key, message):
        asyncio.run_coroutine_threadsafe(self.produce(key, message.data), self.loop)

    async def produce(self, key, payload):
        count, start, interval, size = payload.request.inputs
        for index in range(count):
            token = await next_token(index, start, interval)
            self.outbox.put(OutgoingMessage(key, "stream", torch.tensor([token])))
        payload.data = {"tensor": torch.from_numpy(make_tensor(size))} if size else {}
        self.outbox.put(OutgoingMessage(key, "result", payload))


class Client:
    def __init__(self, coordinator):
        self.coordinator, self.ids = coordinator, map(str, itertools.count())

    async def tokens(self, take, *ask):
        async for message in self.coordinator.stream(next(self.ids), OmniRequest([*ask, 0])):
            if isinstance(message, StreamMessage):
                take(message.chunk["ids"])

    async def tensor(self, size):
        result = await self.coordinator.submit(next(self.ids), OmniRequest([0, 0, 0, size]))
        return result["nanoseconds"]


def stage(name, following=None):
    return StageConfig(
        name=name,
        process=name,
        factory_path=f"{__name__}.{name.title()}",
        next=following,
        stream_to=[following] if following else [],
        terminal=not following,
        can_accept_stream_before_payload=name != "source",
    )


@contextlib.asynccontextmanager
async def start():
    with tempfile.TemporaryDirectory() as sockets:
        stages = [stage("source", "middle"), stage("middle", "last"), stage("last")]
        endpoints = EndpointsConfig(base_path=sockets)
        runner = MultiProcessPipelineRunner(
            PipelineConfig(model_path="relay", stages=stages, endpoints=endpoints)
        )
        await runner.start(timeout=300)
        try:
            yield Client(runner.coordinator)
        finally:
            await runner.stop()
