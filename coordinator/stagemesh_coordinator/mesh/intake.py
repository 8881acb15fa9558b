"""A request's input: checked, counted, and put on the edges that take it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import islice

from grpc import StatusCode

from stagemesh.chunk import CONTENT_FIELDS
from stagemesh.errors import MeshError, exhausted, invalid, unknown_name
from stagemesh.limits import MIB
from stagemesh.pacing import Steps
from stagemesh.pipeline.spec import Edge
from stagemesh.v1.chunk_pb2 import Chunk
from stagemesh.wire import codec, splice
from stagemesh.wire.chunk_checks import checks
from stagemesh.wire.flow import Outbound
from stagemesh.wire.tensors import Bytes
from stagemesh.wire.weighing import PLAIN_BYTES

_MOST_NAMED = 32


class Intake:
    def __init__(self, edges: Sequence[Edge], max_request_mb: int) -> None:
        # By stage, once the request has a route.
        self.outbound: dict[str, Outbound] = {}
        # The stages whose workers are of release 0.1.0, and would not notice a video.
        self.older: Collection[str] = ()
        self.turns = 0
        self.is_turn_open = True
        self._edges = edges
        self._max_request_mb = max_request_mb
        self._bytes = 0

    @property
    def held(self) -> int:
        """The edges mostly queue the same bytes."""
        return max([each.held for each in self.outbound.values()], default=0)

    def check_room(self, size: int) -> None:
        if self._bytes + size > self._max_request_mb * MIB:
            raise exhausted(f"the input is over {self._max_request_mb} MiB (limits.max_request_mb)")

    def count(self, size: int) -> None:
        self.check_room(size)
        self._bytes += size

    def putting(
        self, payload: splice.Payload, chunk: Chunk, attached: Sequence[Bytes] = ()
    ) -> Steps[None]:
        """`chunk` is the parsed `payload`, less the large tensors in `attached`."""
        self.count(len(payload))
        yield from checks(chunk, attached)
        edges, to = self._edges, set()
        for name in chunk.to or ():
            if all(edge.target != name for edge in edges):
                targets = [edge.target for edge in edges]
                raise invalid(unknown_name("input stage", name, targets), "to")
            to.add(name)
            yield
        if all(edge.only is not None for edge in edges):
            _check_taken(chunk, {field for edge in edges for field in edge.only or ()})
        if self.older and chunk.HasField("video"):
            _check_watchers([edge for edge in edges if not to or edge.target in to], self.older)
        self.turns += chunk.segment_end
        self.is_turn_open = not chunk.segment_end
        for edge in edges:
            if (outbound := self.outbound.get(edge.target)) is not None:
                only = edge.only if not to or edge.target in to else ()
                if only is None or (len(payload) > PLAIN_BYTES and _takes_all(only, chunk)):
                    outbound.put(payload)
                elif (part := codec.select(chunk, only)) is not None:
                    yield
                    if attached and codec.has_attachments(part):
                        part = codec.select(codec.parse(payload), only) or part
                    outbound.put(part.SerializeToString())
        yield

    def end(self) -> None:
        self.is_turn_open = False
        for outbound in self.outbound.values():
            if not outbound.closed:
                outbound.finish()


def _fields(chunk: Chunk) -> list[str]:
    return [field.name for field, _ in chunk.ListFields() if field.name in CONTENT_FIELDS]


def _keys_taken(only: Collection[str], chunk: Chunk) -> int:
    """Looks up the edge's few keys, and not the chunk's, which may be very many."""
    keys = {name.removeprefix("data.") for name in only if name.startswith("data.")}
    return sum(key in chunk.data for key in keys)


def _takes_all(only: Collection[str], chunk: Chunk) -> bool:
    """Whether `select` would only copy it, which cannot be paused."""
    fields = _fields(chunk)
    return bool(fields) and all(
        name in only or (name == "data" and _keys_taken(only, chunk) == len(chunk.data))
        for name in fields
    )


def _check_watchers(edges: Sequence[Edge], older: Collection[str]) -> None:
    for edge in edges:
        if edge.target in older and (edge.only is None or "video" in edge.only):
            message = f"stage '{edge.target}' takes no video: its worker is of release 0.1.0"
            raise MeshError(StatusCode.FAILED_PRECONDITION, message, param="video")


def _check_taken(chunk: Chunk, taken: set[str]) -> None:
    """Input that no stage takes would vanish without a word."""
    fields = _fields(chunk)
    if "video" in fields and "video" not in taken:
        raise invalid(f"this pipeline takes no video; it takes {', '.join(sorted(taken))}", "video")
    if fields and taken.isdisjoint(fields) and not _keys_taken(taken, chunk):
        given = [name for name in fields if name != "data"]
        given += sorted(f"data.{key}" for key in islice(chunk.data, _MOST_NAMED))
        refused = f"{' or '.join(given):.200}"
        message = f"this pipeline takes no {refused}; it takes {', '.join(sorted(taken))}"
        raise invalid(message, given[0])
