"""Admits live sessions, whichever door they come through."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from stagemesh.errors import MeshError
from stagemesh.wire.signal import Signal
from stagemesh.wire.waiting import first_of
from stagemesh_coordinator.live.mesh_stages import MeshStages
from stagemesh_coordinator.live.recording import LiveRecorder
from stagemesh_coordinator.live.session import Session
from stagemesh_coordinator.mesh.served import ServedPipeline
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.gateway import Gateway

# For a door to tell its caller why the session has ended.
_LAST_WORDS_SECONDS = 3


class Sessions:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        served = gateway.service.served
        self._open: dict[str, set[Session]] = {each.name: set() for each in served}
        self._recorders = {each.name: LiveRecorder(each.membership.label) for each in served}
        self._is_draining = False
        self._closed = Signal()

    @contextlib.contextmanager
    def open(self, model: str, answers: bool, traceparent: str) -> Iterator[Session]:
        """A session with the defaults of the pipeline that `model` chooses, or an ApiError.

        Without `answers`, or in a pipeline that cannot chat, it only transcribes.
        """
        if self._is_draining:
            raise _shutting_down()
        served = self._gateway.choose(model, "chat" if answers else "transcribe")
        count = self._gateway.service.commons.count("sessions", served.name)
        if not count.take(most := served.pipeline.limits.max_sessions):
            served.membership.recorder.refusal("max_sessions")
            message = f"{most} sessions are open (limits.max_sessions)"
            raise ApiError(message, status=429, code="resource_exhausted")
        try:
            with self._running(served, answers, traceparent) as session:
                yield session
        finally:
            count.add(-1)
            served.membership.note_calls(count.total() > 0)

    @contextlib.contextmanager
    def _running(
        self, served: ServedPipeline, answers: bool, traceparent: str
    ) -> Iterator[Session]:
        limits, others = served.pipeline.limits, self._open[served.name]
        stages, recorder = (
            MeshStages(self._gateway, served, traceparent),
            self._recorders[served.name],
        )
        settings = stages.defaults(answers)
        if settings.reply and settings.reply.spoken:
            try:
                served.keeper.check_new_session()
            except MeshError as error:
                raise ApiError.of(error) from None
        session = Session(served.name, stages, settings, limits, recorder)
        others.add(session)
        served.membership.note_calls(True)
        recorder.sessions.inc()
        try:
            yield session
        finally:
            session.end()
            others.remove(session)
            recorder.sessions.dec()
            self._closed.notify()

    async def drain(self, grace: float) -> None:
        """Refuses new sessions, and lets the open ones go on for `grace` seconds."""
        self._is_draining = True
        await first_of(self._all_closed(), timeout=grace)
        for session in [each for group in self._open.values() for each in group]:
            session.end(_shutting_down(f": the session had {grace:g} s to end (--grace)"))
        await first_of(self._all_closed(), timeout=_LAST_WORDS_SECONDS)

    async def _all_closed(self) -> None:
        while any(self._open.values()):
            await self._closed.wait()


def _shutting_down(more: str = "") -> ApiError:
    return ApiError(f"the coordinator is shutting down{more}", status=503, code="unavailable")
