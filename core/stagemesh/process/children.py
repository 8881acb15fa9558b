"""Starting mesh processes so that none outlives its parent.

A child reads its settings as JSON from standard input, which keeps them off the command line,
and reports back as JSON lines on a pipe.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NoReturn

from stagemesh.pipeline.dump import dump_pipeline
from stagemesh.pipeline.load import parse_pipeline
from stagemesh.pipeline.spec import Pipeline
from stagemesh.process import prompt

WORKER_MODULE = "stagemesh_services.worker"


def _command(module: str, title: str) -> list[str | bytes]:
    # The title is only there for `ps`. As text, it would have to fit the locale's encoding.
    return [sys.executable, "-P", "-m", module, title.encode()]


def packed(pipeline: Pipeline) -> dict[str, Any]:
    """As JSON can carry it."""
    return {"pipeline": dump_pipeline(pipeline), "folder": pipeline.folder and str(pipeline.folder)}


def unpacked(data: Mapping[str, Any]) -> Pipeline:
    return parse_pipeline(data["pipeline"], Path(data["folder"]) if data["folder"] else None)


def _settings_file(pipeline: Pipeline, settings: dict[str, Any]) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115 - the caller hands it on
    file.write(json.dumps(settings | packed(pipeline)).encode())
    file.seek(0)
    return file


class Child:
    """A process in a group of its own, which the kernel kills if this process dies.

    It inherits the file descriptors in `shared`.
    """

    def __init__(
        self,
        module: str,
        title: str,
        pipeline: Pipeline,
        settings: dict[str, Any],
        env: Mapping[str, str],
        shared: Sequence[int] = (),
    ) -> None:
        lifeline, self._lifeline = os.pipe()
        events, child_events = os.pipe()
        self.events = open(events, "rb")  # noqa: SIM115 - closed by reap()
        try:
            settings = {**settings, "lifeline": lifeline, "events": child_events}
            with _settings_file(pipeline, settings) as stdin:
                self.process = subprocess.Popen(
                    _command(module, title),
                    stdin=stdin,
                    stdout=2,  # What a stage prints must not end up in a command's JSON.
                    env={**prompt.environment(), **env},
                    pass_fds=(lifeline, child_events, *shared),
                    start_new_session=True,
                )
        finally:
            os.close(lifeline)
            os.close(child_events)

    def reap(self) -> int:
        """Kills whatever is left of the child's group, and returns its exit status."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        os.close(self._lifeline)
        self.events.close()
        return self.process.wait()


def become(
    module: str, title: str, pipeline: Pipeline, settings: dict[str, Any], env: Mapping[str, str]
) -> NoReturn:
    """Replaces this process with what would otherwise be a child."""
    env = {**prompt.environment(), **env}  # While standard input is still the terminal.
    with _settings_file(pipeline, settings) as stdin:
        os.dup2(stdin.fileno(), 0)
    os.execve(sys.executable, _command(module, title), env)


class Parent:
    """The child's view of whoever started it."""

    def __init__(self) -> None:
        self.settings: dict[str, Any] = json.load(sys.stdin)
        self.pipeline = unpacked(self.settings)
        self.is_listening = "events" in self.settings
        if self.is_listening:
            os.set_inheritable(self.settings["events"], False)
            _die_with_writer(self.settings["lifeline"])

    def tell(self, **event: Any) -> None:
        if self.is_listening:
            os.write(self.settings["events"], json.dumps(event).encode() + b"\n")


def _die_with_writer(pipe: int) -> None:
    """Has the kernel kill this process group when the pipe's other end closes.

    A watching thread would need the GIL, and PR_SET_PDEATHSIG would spare our own children.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([pipe], [], [], 0)[0]:
        sys.exit("the parent process is gone")
