"""Starting mesh processes so that none outlives its parent.

A child reads its settings as JSON from standard input, which keeps them off the command line,
and reports back as JSON lines on a pipe.
"""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NoReturn

from stagemesh.pipeline.dump import dump_pipeline
from stagemesh.pipeline.load import parse_pipeline
from stagemesh.pipeline.spec import Pipeline
from stagemesh.process import prompt

WORKER_MODULE = "stagemesh_services.worker"
# Windows has none. There only `check` starts a child, which limits its own time.
_HAS_GROUPS = hasattr(os, "killpg")


def _command(module: str, title: str) -> list[str | bytes]:
    # The title is only there for `ps`. As text, it would have to fit the locale's encoding.
    return [sys.executable, "-P", "-m", module, title.encode()]


def packed(pipeline: Pipeline) -> dict[str, Any]:
    """As JSON can carry it."""
    return {"pipeline": dump_pipeline(pipeline), "folder": pipeline.folder and str(pipeline.folder)}


def unpacked(data: Mapping[str, Any]) -> Pipeline:
    return parse_pipeline(data["pipeline"], Path(data["folder"]) if data["folder"] else None)


@contextlib.contextmanager
def _settings_file(pipeline: Pipeline, settings: dict[str, Any]) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        file.write(json.dumps(settings | packed(pipeline)).encode())
        file.seek(0)
        yield file


class Child:
    """A process in a group of its own, which is killed if this process dies.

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
        command, env = _command(module, title), {**prompt.environment(), **env}
        # Any step can fail for lack of descriptors or memory, and then nothing stays open.
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            self.events, events = _pipe(ours, theirs)
            if _HAS_GROUPS:
                lifeline, _ = _pipe(theirs, ours)
                pipes = {"lifeline": lifeline.fileno(), "events": events.fileno()}
                options: dict[str, Any] = {
                    "stdout": 2,  # What a stage prints must not end up in a command's JSON.
                    "pass_fds": (*pipes.values(), *shared),
                    "start_new_session": True,
                }
            else:
                pipes, options = {"events": 1}, {"stdout": events}
            stdin = theirs.enter_context(_settings_file(pipeline, settings | pipes))
            self.process = subprocess.Popen(command, stdin=stdin, env=env, **options)
            self._pipes = ours.pop_all()

    def reap(self) -> int:
        """Kills whatever is left of the child's group, and returns its exit status."""
        # macOS refuses a group in which all are dead.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if _HAS_GROUPS:
                os.killpg(self.process.pid, signal.SIGKILL)
            else:
                self.process.kill()
        self._pipes.close()
        return self.process.wait()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"its process exited with status {status}"
    names = {each.value: each.name for each in signal.Signals}  # Real-time signals have none.
    return f"its process was killed by {names.get(-status, f'signal {-status}')}"


def _pipe(
    reading: contextlib.ExitStack, writing: contextlib.ExitStack
) -> tuple[IO[bytes], IO[bytes]]:
    """Each end closes with its stack."""
    read, write = os.pipe()
    return reading.enter_context(open(read, "rb")), writing.enter_context(open(write, "wb"))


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
        if "lifeline" in self.settings:
            os.set_inheritable(self.settings["events"], False)
            kill_at_hangup(lifeline := self.settings["lifeline"], -os.getpgrp())
            with selectors.DefaultSelector() as selector:  # `select` takes no high descriptor.
                selector.register(lifeline, selectors.EVENT_READ)
                if selector.select(0):
                    sys.exit("the parent process is gone")
        elif self.is_listening:
            self.settings["events"] = os.dup(1)
            os.dup2(2, 1)  # What a stage prints must not pass for an event.

    def tell(self, **event: Any) -> None:
        if self.is_listening:
            os.write(self.settings["events"], json.dumps(event).encode() + b"\n")


def kill_at_hangup(pipe: int, pid: int, writer: int | None = None) -> None:
    """Has a process, or with a negative `pid` a group, killed when the pipe's writer closes.

    Give the `writer` if it is in this process, whose death may close either end first.
    A watching thread would need the GIL, and PR_SET_PDEATHSIG would spare our own children.
    """
    try:
        from fcntl import F_SETFL, F_SETOWN, F_SETSIG, fcntl
    except ImportError:  # Only Linux does it in the kernel. Elsewhere a shell waits.
        script = f"trap '' INT TERM; read line; kill -s KILL -- {pid}"
        as_stdin = [(os.POSIX_SPAWN_DUP2, pipe, 0)]
        group = max(-pid, 0)  # The one that it ends, or else its own, which outlives ours.
        os.posix_spawn("/bin/sh", ["sh", "-c", script], {}, file_actions=as_stdin, setpgroup=group)
        return
    for end in (pipe,) if writer is None else (pipe, writer):
        fcntl(end, F_SETOWN, pid)
        fcntl(end, F_SETSIG, signal.SIGKILL)
        fcntl(end, F_SETFL, os.O_ASYNC)
