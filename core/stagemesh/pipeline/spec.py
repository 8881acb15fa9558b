"""A pipeline as plain, validated data."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stagemesh.pipeline.document import Document
from stagemesh.pipeline.errors import Origin

ENGINES = ("auto", "torch", "vllm")
CPU_WEIGHTS = ("float", "int8")
OUTPUT_TYPES = ("text", "audio", "image", "video", "data")


@dataclass(frozen=True)
class CodeSpec:
    uses: str
    args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Edge:
    source: str
    target: str
    only: tuple[str, ...] | None = None
    send: CodeSpec | None = None
    receive: CodeSpec | None = None
    stream: bool = True


@dataclass(frozen=True)
class Stage:
    name: str
    uses: str
    model: str | None = None
    engine: str = "auto"
    # One entry per replica: "auto", "cpu", or GPU indices such as "0,1".
    devices: tuple[str, ...] = ("auto",)
    args: dict[str, Any] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    output: str | None = None
    # Where the stage runs, when it is not started here.
    addresses: tuple[str, ...] = ()
    # A ModelPlugin for the stage's engine.
    plugin: CodeSpec | None = None
    # The branch, tag or commit of a model on the Hub.
    revision: str | None = None
    # The fields of its output that the client gets.
    output_only: tuple[str, ...] | None = None
    # Outside the graph: only a request's `entry` reaches it, and the mesh can do without it.
    standalone: bool = False
    # A wish for its language model on a CPU. Like `engine`, it is not in the fingerprint.
    cpu_weights: str = "float"

    @property
    def replicas(self) -> int:
        return len(self.devices)


@dataclass(frozen=True)
class Limits:
    # Requests that one coordinator admits at a time.
    max_requests: int = 1024
    # What a stage may hold for one request where its producer cannot be paused.
    max_buffer_mb: int = 1024
    # Seconds after which a request that makes no progress in a stage fails.
    stall_timeout: float = 300.0
    # The most input that one request may send.
    max_request_mb: int = 4096
    # What all clients together may make one process hold.
    max_held_mb: int = 4096
    # Seconds for which a client may leave a connection unused, or something half sent.
    client_timeout: float = 60.0
    # Live sessions that one coordinator holds at a time.
    max_sessions: int = 400
    # Seconds after which a live session ends.
    session_timeout: float = 3600.0
    # The same, for one whose caller sends nothing and is sent no answer.
    session_idle_timeout: float = 600.0
    # Seconds that a request for sound may wait for room. None lets all in, however late they play.
    max_wait: float | None = None


@dataclass(frozen=True)
class Ignored:
    """A key of a vLLM-Omni file that has no meaning here."""

    key: str
    reason: str
    origin: Origin

    def __str__(self) -> str:
        line = f"{Path(self.origin.source).name}:{self.origin.line}: {self.key}: {self.reason}"
        return line if line.isprintable() else ascii(line)


@dataclass(frozen=True)
class Pipeline:
    name: str
    # In topological order.
    stages: dict[str, Stage]
    # In the file's order, then an edge from `input` to each stage in the graph that has none.
    edges: tuple[Edge, ...]
    limits: Limits = Limits()
    # The folder of the pipeline file, where `module:name` is looked for first.
    folder: Path | None = None
    # Where each `uses` was first written, for errors that are found after loading.
    mentions: dict[str, Origin] = field(default_factory=dict, compare=False, repr=False)
    # What it was built from, for the line of any other value.
    document: Document | None = field(default=None, compare=False, repr=False)
    # For a vLLM-Omni file: what was left out, and whether it still lacks a checkpoint.
    ignored: tuple[Ignored, ...] = field(default=(), compare=False, repr=False)
    needs_model: bool = field(default=False, compare=False, repr=False)

    @property
    def graph_stages(self) -> dict[str, Stage]:
        """All but the standalone stages."""
        return {name: stage for name, stage in self.stages.items() if not stage.standalone}

    def edges_into(self, name: str) -> list[Edge]:
        return [edge for edge in self.edges if edge.target == name]

    def edges_from(self, name: str) -> list[Edge]:
        return [edge for edge in self.edges if edge.source == name]
