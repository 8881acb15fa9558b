"""Stages whose own code hangs, exits, forks or breaks its GPU."""

import asyncio
import contextlib
import ctypes
import gc
import logging.handlers
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

from stagemesh import Batcher, Chunk, MeshError, ModelPlugin, Stepper
from stagemesh.process.children import Parent

# Of `asyncio.to_thread`.
THREADS = min(32, os.cpu_count() + 4)


def hang_here(*_):
    threading.Event().wait()


def call_each(functions):
    return [function() for function in functions]


class Unruly:
    """Runs the method that its first chunk names, and answers with the result and its pid."""

    def __init__(self, model, device, args):
        self.batcher = Batcher(call_each, 1)
        self.stepper = Stepper(lambda jobs: jobs, lambda job, _: (job(), True))
        self.warmup_seconds = args.get("warmup_seconds", 0)

    async def warmup(self):
        time.sleep(self.warmup_seconds)

    async def __call__(self, request):
        self.params = request.params
        name = (await anext(request.inputs)).text
        if name == "long_call":
            call = asyncio.ensure_future(self.batcher(lambda: time.sleep(4)))
            while not (await asyncio.wait([call], timeout=0.1))[0]:
                yield Chunk()
        elif name == "long_threads":
            calls = asyncio.gather(*(asyncio.to_thread(time.sleep, 4) for _ in range(THREADS)))
            while not (await asyncio.wait([calls], timeout=0.1))[0]:
                yield Chunk()
        elif name == "keeps_state":
            request.kept("state", lambda: type("State", (), {"close": sys.exit})())
        else:
            result = await getattr(self, name)()
            yield Chunk(data={"result": result, "pid": os.getpid()})

    async def fine(self):
        await asyncio.to_thread(int)
        return await self.batcher(int)

    # Hanging.

    async def hang_in_batcher(self):
        await self.batcher(hang_here)

    async def hang_in_stepper(self):
        await anext(self.stepper(hang_here))

    async def hang_in_threads(self):
        await asyncio.gather(*(asyncio.to_thread(hang_here) for _ in range(THREADS + 1)))

    async def hang_on_loop(self):
        hang_here()

    async def hang_with_gil(self):
        ctypes.PyDLL(None).sleep(600)

    async def await_for_ever(self):
        await asyncio.Event().wait()

    async def swallow_cancel(self):
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.Event().wait()

    async def hang_one_thread(self):
        await asyncio.to_thread(hang_here)

    async def long_queues(self):
        """Each takes longer than the timeout to empty, and never stands still."""
        self.backlog = asyncio.gather(
            *(self.batcher(lambda: time.sleep(0.1)) for _ in range(50)),
            *(asyncio.to_thread(time.sleep, 0.1) for _ in range(50 * THREADS)),
        )

    # Exiting.

    def leave(self):
        raise {
            "SystemExit": SystemExit(3),
            "KeyboardInterrupt": KeyboardInterrupt(),
            "Base": type("Base", (BaseException,), {})(),
        }[self.params["error"]]

    async def leaving(self):
        await asyncio.sleep(0)
        self.leave()

    async def in_wait_for(self):
        await asyncio.wait_for(self.leaving(), 30)

    async def in_gather(self):
        await asyncio.gather(self.leaving(), self.leaving(), asyncio.sleep(0.1))

    async def in_task(self):
        await asyncio.create_task(self.leaving())

    async def in_task_group(self):
        async with asyncio.TaskGroup() as group:
            group.create_task(self.leaving())
            group.create_task(asyncio.sleep(30))

    async def in_thread(self):
        await asyncio.gather(asyncio.to_thread(self.leave))

    async def in_batcher(self):
        await asyncio.gather(self.batcher(self.leave))

    async def in_stepper(self):
        await anext(self.stepper(self.leave))

    async def unawaited(self):
        loop = asyncio.get_running_loop()
        loop.call_soon(self.leave)
        loop.call_later(0.001, self.leave)
        loop.call_soon(loop.stop)
        self.task = asyncio.create_task(self.leaving())
        self.task.add_done_callback(lambda _: self.leave())
        await asyncio.sleep(0.05)

    async def unprintable(self):
        raise type("Unprintable", (Exception,), {"__str__": sys.exit})

    # Children.

    async def child(self):
        return await asyncio.to_thread(globals()[self.params["of"]], self.params.get("method"))

    async def child_on_loop(self):
        return globals()[self.params["of"]](self.params.get("method"))

    async def asyncio_child(self):
        process = await asyncio.create_subprocess_exec("sleep", "60")
        process.terminate()
        return await process.wait()

    # Dying.

    async def die(self):
        os.kill(os.getpid(), self.params["signal"])
        await asyncio.Event().wait()

    async def write_junk(self):
        """To its worker's pipe to the supervisor, as code with a stale descriptor might."""
        junk = b'\xff\n[]\n7\n{"address": 5}\n{"address": "127.0.0.1:1"}\n' + b"[" * 20_000 + b"\n"
        gc.unfreeze()
        [parent] = [each for each in gc.get_objects() if type(each) is Parent]
        os.write(parent.settings["events"], junk)

    async def log_to_a_buffer(self):
        file = logging.FileHandler(self.params["path"])
        logger = logging.getLogger("buffered")
        logger.addHandler(logging.handlers.MemoryHandler(100, target=file))
        logger.warning("the last words")

    # The GPU.

    async def fail_with_driver(self):
        ctypes.CDLL(self.params["driver"]).set_error(self.params["code"])
        raise RuntimeError("a call on the GPU failed")

    async def on_gpu(self):
        import torch

        def run(index, size):
            row = torch.zeros(size, device="cuda")
            return row[torch.tensor([index], device="cuda")].item()

        index, size = self.params["index"], self.params["size"]
        return await self.batcher(lambda: run(index, size))


def write_unruly(folder, names, edges=(), **more):
    """A pipeline of such stages side by side. `names` may map each to more of its keys."""
    from meshes import write_pipeline

    (folder / "unruly.py").symlink_to(__file__)
    keys = names if isinstance(names, dict) else {name: {} for name in names}
    stages = {name: {"uses": "unruly:Unruly", "output": "data", **keys[name]} for name in keys}
    return write_pipeline(folder, stages, edges, **more)


def tell(client, stage, method, /, **params):
    return client.generate(method, outputs=[stage], params={stage: params}, timeout=60)


def pid_that_answers(client, stage):
    """Or None, if the stage fails a plain request."""
    with contextlib.suppress(MeshError):
        [chunk] = tell(client, stage, "fine")
        return chunk.data["pid"]


async def exiting_transform(request):
    async def leave():
        sys.exit(3)

    async for chunk in request.inputs:
        if chunk.text == "in_transform":
            await asyncio.gather(leave())
        yield chunk


async def holding(request):
    """Does with its input what `how` says. Only reference counts free memory in its worker."""
    gc.disable()
    how = request.params.get("how")
    if how == "idle":
        await asyncio.Event().wait()
    elif how == "shout":
        for _ in range(request.params["n"]):
            yield Chunk(text="x" * request.params["size"])
    elif how == "reads_on":
        with open(request.params["path"], "w") as file:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
            try:
                file.write(f"{len([chunk async for chunk in request.inputs])} chunks were all")
            except asyncio.CancelledError:
                file.write("cancelled again")
    elif how == "reads_aside":

        async def read():
            with open(request.params["path"], "w") as file:
                try:
                    file.write(f"{len([chunk async for chunk in request.inputs])} chunks were all")
                except asyncio.CancelledError:
                    file.write("cancelled")

        reading = asyncio.create_task(read())
        await asyncio.sleep(0)
        yield Chunk(text="reading")
        await asyncio.wait([reading, asyncio.Future()])  # A cancel does not reach the task.
    elif how == "lanes":
        yield Chunk(text=str(sum(type(each).__name__ == "Lane" for each in gc.get_objects())))
    elif how == "count":
        turns, loop = [0], asyncio.get_running_loop()

        def count_turns():
            turns[0] += 1
            turns[1:] = [loop.call_soon(count_turns)]

        count_turns()
        chunks = len([chunk async for chunk in request.inputs])
        turns[1].cancel()
        yield Chunk(data={"chunks": chunks, "turns": turns[0]})
    else:
        async for chunk in request.inputs:
            yield Chunk(text=str(len(chunk.text)), segment_end=chunk.segment_end)


def stay_busy(path):
    open(path, "w").close()
    time.sleep(60)


def pool(method):
    context = multiprocessing.get_context(method)
    with tempfile.TemporaryDirectory() as folder, context.Pool(1) as workers:
        # Leaving the block has to end a busy worker.
        workers.apply_async(stay_busy, (began := f"{folder}/began",))
        [child] = multiprocessing.active_children()
        while not os.path.exists(began):
            time.sleep(0.01)
    return child.exitcode


def process(method):
    """Ends each at once, which may be before it has run at all."""
    codes = set()
    for _ in range(10 if method == "fork" else 1):
        child = multiprocessing.get_context(method).Process(target=time.sleep, args=(60,))
        child.start()
        child.terminate()
        child.join(20)
        codes.add(child.exitcode)
    [code] = codes
    return code


def executor(method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as workers:
        workers.submit(os.getpid).result()
        [child] = multiprocessing.active_children()
        child.terminate()
        with contextlib.suppress(BrokenProcessPool):
            workers.submit(time.sleep, 60).result()
    return child.exitcode


def fork(_):
    if not (pid := os.fork()):
        time.sleep(60)
        os._exit(0)
    os.kill(pid, signal.SIGTERM)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def fork_that_exits(_):
    if not (pid := os.fork()):
        sys.exit(7)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def fork_with_a_batcher(method):
    def catch():
        with contextlib.suppress(ZeroDivisionError):
            asyncio.run(Batcher(call_each)(lambda: 1 / 0))
        sys.exit(7)

    child = multiprocessing.get_context(method).Process(target=catch)
    child.start()
    child.join(20)
    return child.exitcode


def popen(_):
    # gRPC starts its threads in every fork, and they abort it if their descriptors are closed.
    child = subprocess.Popen(["sleep", "60"], preexec_fn=os.getpid, close_fds=False)
    child.terminate()
    return child.wait()


class UnrulyPlugin(ModelPlugin):
    """Does what a request's id says, in the hook that it names."""

    def __init__(self, model, args):
        super().__init__(model, args)
        self.ids = {}

    def act(self, hook, slots):
        for slot in slots:
            if self.ids[slot] == f"exit-{hook}":
                sys.exit(3)
            if self.ids[slot] == f"hang-{hook}":
                hang_here()

    def on_add_request(self, slot, request):
        self.ids[slot] = request.id
        self.act("add", [slot])

    def prepare_extra_inputs(self, batch):
        self.act("step", batch.slots)
        return {}

    def process_logits(self, logits, batch):
        self.act("logits", batch.slots)
        return logits

    def on_remove_request(self, slot):
        self.act("remove", [slot])
