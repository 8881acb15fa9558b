"""A stage with no processes around it, under the worker's own task and codec."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from grpc import StatusCode

from stagemesh.chunk import CLIENT, INPUT, Chunk
from stagemesh.client.messages import encode_input, opening
from stagemesh.errors import MeshError
from stagemesh.pipeline.spec import Limits
from stagemesh.process.exits import run_until_done
from stagemesh.wire import codec, splice
from stagemesh.wire.flow import parcel
from stagemesh.wire.signal import Signal
from stagemesh.wire.values import Decoder
from stagemesh_services.worker.loading import LoadedStage, as_code, construct, explain
from stagemesh_services.worker.outlet import Target
from stagemesh_services.worker.stage_request import Ticket
from stagemesh_services.worker.task import StageTask, as_mesh_error


class Tape(list[splice.Payload]):
    """The chunks of one edge, serialized so that no stage sees another's objects."""

    credit = 1
    granted = Signal()

    def put(self, payload: bytes) -> None:
        self.append(payload)

    async def send(self, payload: bytes, detached: Sequence[Any] = ()) -> None:
        self.append(codec.inline(payload, detached))


async def play(
    task: StageTask,
    ticket: Ticket,
    params: dict[str, Any],
    inputs: Mapping[str, Tape],
    targets: Mapping[str, Collection[str] | None],
) -> dict[str, Tape]:
    """Runs a task to its end. `targets` has the `only` of each edge out."""
    for source, tape in inputs.items():
        lane = task.inbox.add_lane(source)
        lane.put([parcel(each) for each in tape])
        lane.end()
    outputs = {name: Tape() for name in targets}
    for name, only in targets.items():
        task.outlet.targets[name] = Target(outputs[name], lambda: None, only)
    done: asyncio.Queue[MeshError | None] = asyncio.Queue()
    task.chains_errors = True
    try:
        task.start(ticket, task.code.params(params), done.put_nowait)
    except MeshError as error:
        raise as_mesh_error(error, task.stage) from None
    try:
        if failure := await done.get():
            raise failure
    finally:
        task.cancel()
    return outputs


def run_stage(
    stage: Any,
    inputs: str | Chunk | Iterable[str | Chunk],
    *,
    params: Mapping[str, Any] | None = None,
    outputs: Iterable[str] = (),
    targets: Sequence[str] = (CLIENT,),
    model: Any = None,
    device: str = "cpu",
    args: Mapping[str, Any] | None = None,
) -> list[Chunk]:
    """The chunks that one stage sends. A failure raises the MeshError that a client would see.

    A class is made from `model`, `device` and `args`, warmed up, and closed at the end. A function
    or an instance is used as it is. `outputs` and `targets` become the request's, and the
    result is what the first target gets.
    """
    name, is_class = getattr(stage, "__name__", type(stage).__name__), isinstance(stage, type)
    if not is_class and (model or args):
        raise TypeError(f"'{name}' is not a class, so nothing would read `model` or `args`")
    items: Any = [inputs] if isinstance(inputs, str | Chunk | bytes | Mapping) else inputs
    tape = Tape(encode_input(item).payload for item in items)
    for payload in tape:
        codec.check(codec.parse(payload))
    request = opening(outputs, {name: params or {}}, "", "")
    given = Decoder().fields(request.params[name].fields)
    ticket = Ticket(request.request_id, outputs=frozenset(request.outputs))
    try:
        if is_class:
            stage = construct(stage, model and str(model), device, dict(args or {}))
        loaded = LoadedStage(as_code(name, stage, {}), {}, {}, device)
        if is_class:
            _wait(loaded.call_hook("warmup"))
    except Exception as error:
        message = f"it failed to load: {explain(error)}"
        raise MeshError(StatusCode.FAILED_PRECONDITION, message, name) from error
    task = StageTask(name, loaded.main, [INPUT], [*targets, CLIENT], Limits.max_buffer_mb)
    try:
        tapes = _wait(play(task, ticket, given, {INPUT: tape}, dict.fromkeys(targets)))
    finally:
        if is_class:
            _wait(loaded.call_hook("close"))
    return [codec.load(each) for each in tapes[targets[0]]]


def _wait(work: Any) -> Any:
    future = asyncio.run_coroutine_threadsafe(work, _loop())
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C or a test's timeout.


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as in a worker, since an instance may hold on to its first loop."""
    loop = asyncio.new_event_loop()
    for_ever = (loop, loop.create_future())
    threading.Thread(target=run_until_done, args=for_ever, name="run_stage", daemon=True).start()
    return loop
