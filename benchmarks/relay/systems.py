"""The systems under test, and how one is started, measured and stopped."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.relay.processes import send_signal, tree

ROOT = Path(__file__).parents[2]
ENVIRONMENTS = Path(os.environ.get("PEERS") or Path.home() / ".cache/stagemesh/peers")
# Without cached bytecode, the time to ready would be that of compiling the imports.
ENV = {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}
RELAY = ("round_trip", "tokens", "paced", "tensor")
# Some of Ray's servers bind every interface whatever they are told, so a peer gets a network of
# its own that has nothing but loopback.
LOOPBACK_ONLY = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


@dataclass
class System:
    arguments: str  # The driver's: a module, and what its `start` takes.
    measures: tuple[str, ...] = RELAY
    env: dict[str, str] = field(default_factory=dict)
    peer: bool = False


SYSTEMS = {
    "stagemesh": System("mesh", (*RELAY, "bulk", "scale", "footprint")),
    "stagemesh-grpc": System("mesh", (*RELAY, "bulk"), {"STAGEMESH_SAME_HOST": "0"}),
    "stagemesh-10": System("mesh 10", ("scale",)),
    "ring": System("ring"),
    "triton": System("triton_ensemble", peer=True),
    "ray": System("ray_serve", peer=True),
    "sglang": System("sglang_pipeline", peer=True),
}


def python_of(name):
    return ENVIRONMENTS / name / "bin/python" if SYSTEMS[name].peer else Path(sys.executable)


class Running:
    """Peers poll while idle, so each is paused except when it is measured."""

    def __init__(self, name, logs):
        self.name, self.system, self.log = name, SYSTEMS[name], logs / f"{name}.log"
        command = [python_of(name), "-m", "benchmarks.relay.driver", *self.system.arguments.split()]
        with self.log.open("w") as log:
            self.driver = subprocess.Popen(
                LOOPBACK_ONLY + command if self.system.peer else command,
                cwd=ROOT,
                env={**os.environ, **ENV, **self.system.env},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )

    def answer(self):
        line = self.driver.stdout.readline()
        if not line:
            sys.exit(f"{self.log.read_text()[-3000:]}\n{self.name} failed; its log is {self.log}")
        if self.system.peer:
            send_signal(tree(self.driver.pid), signal.SIGSTOP)
        return json.loads(line)

    def measure(self, name):
        if self.system.peer:
            send_signal(tree(self.driver.pid), signal.SIGCONT)
        time.sleep(0.3)  # For the timers that came due in the pause.
        with contextlib.suppress(BrokenPipeError):
            self.driver.stdin.write(f"{name}\n".encode())
        return self.answer()

    def close(self):
        send_signal(tree(self.driver.pid), signal.SIGCONT)
        self.driver.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.driver.wait(20)
        if self.driver.returncode is None:
            send_signal(tree(self.driver.pid), signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):  # What a failed driver left behind.
            os.killpg(self.driver.pid, signal.SIGKILL)
        self.driver.wait()
