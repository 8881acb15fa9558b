"""Which stages do each task, from the graph and from what the stages declare."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from stagemesh.chunk import CONTENT_FIELDS, INPUT, MEDIA
from stagemesh.wire.values import Decoder
from stagemesh_coordinator.mesh.routes import onward
from stagemesh_coordinator.replicas.membership import Membership
from stagemesh_coordinator.tasks.errors import ApiError

_MAKES = {
    "chat": "text",
    "complete": "text",
    "embed": "text",
    "transcribe": "text",
    "speak": "audio",
    "draw": "image",
}
_VERBS = {
    "chat": "answer",
    "complete": "continue a prompt",
    "embed": "make embeddings",
    "transcribe": "transcribe",
    "speak": "read text aloud",
    "draw": "make images",
}


@dataclass(frozen=True)
class TaskRole:
    # Where the input goes; "" is wherever the pipeline's own edges take it.
    entry: str
    output: str
    # The stages that take the caller's parameters, each with the types of those it declares.
    params: dict[str, dict[str, str]]


class Roles:
    def __init__(self, membership: Membership) -> None:
        self.pipeline = membership.pipeline
        self.onward = partial(onward, self.pipeline)
        self._declared = membership.declared

    def require(self, task: str) -> TaskRole:
        if (role := self.find(task)) is not None:
            return role
        self._require_known(self.pipeline.graph_stages)
        raise cannot(f"the pipeline '{self.pipeline.name}' cannot", task)

    def may_yet(self, task: str) -> bool:
        """Whether a stage that has not loaded so far could turn out to do the task."""
        stages = self.pipeline.stages
        makes = any(stage.output == _MAKES[task] for stage in stages.values())
        return makes and not self._all_declared()

    def find(self, task: str) -> TaskRole | None:
        # A chat goes in at the pipeline's input, and no edge leads to a standalone stage.
        stages = self.pipeline.graph_stages if task == "chat" else self.pipeline.stages
        doers = [name for name in stages if self.does(name, task)]
        # Of several that chat, the last has the final word.
        for name in reversed(doers) if task == "chat" else doers:
            if output := self.output_after(name, _MAKES[task]):
                return self._role(task, name, output)
        if task in ("chat", "draw") and self._all_declared():
            for name in reversed(list(self.pipeline.graph_stages)):
                is_plain = not self._declared[name].tasks
                if is_plain and self.pipeline.stages[name].output == _MAKES[task]:
                    return self._role(task, "", name)
        return None

    def does(self, stage: str, task: str) -> bool:
        return stage in self._declared and task in self._declared[stage].tasks

    def choices(self, stage: str, param: str) -> list[Any]:
        """The values that a stage allows for a parameter. Empty if it names none."""
        self._require_known([stage])
        declared = (each for each in self._declared[stage].params if each.name == param)
        return [Decoder().value(value) for each in declared for value in each.choices]

    def message_parts(self, answerer: str) -> set[str] | None:
        """The kinds of media that go inside messages, since all who would get them read them so.

        None if none of those says what it reads. They then see only the question's media.
        """
        edges = [e for e in self.pipeline.edges_from(INPUT) if answerer in self.onward(e.target)]
        self._require_known(edge.target for edge in edges)
        kinds, is_declared = set(MEDIA), False
        for edge in edges:
            fields, declared = (
                edge.only or CONTENT_FIELDS,
                self._declared[edge.target].message_parts,
            )
            is_declared |= "messages" in fields and bool(declared)
            if "messages" in fields and not edge.receive:
                kinds &= set(declared)
            else:  # A transcriber or a transform would never see what is in a message.
                kinds -= set(MEDIA if "messages" in fields else fields)
        return kinds if is_declared else None

    def output_after(self, stage: str, kind: str) -> str | None:
        """The first stage with that type of output, from `stage` on."""
        stages = self.pipeline.stages
        return next((name for name in self.onward(stage) if stages[name].output == kind), None)

    def params_between(self, first: str, last: str) -> dict[str, dict[str, str]]:
        return {
            name: {param.name: param.type for param in self._declared[name].params}
            for name in self.onward(first)
            if last in self.onward(name) and name in self._declared
        }

    def _role(self, task: str, doer: str, output: str) -> TaskRole:
        if doer and task != "chat":
            return TaskRole(doer, output, self.params_between(doer, output))
        # Nearest to the output first. A transcriber's `temperature` is not the answer's.
        params = reversed(self.params_between(INPUT, output).items())
        return TaskRole("", output, {n: each for n, each in params if not self.only_transcribes(n)})

    def only_transcribes(self, stage: str) -> bool:
        return self.does(stage, "transcribe") and not self.does(stage, "chat")

    def _all_declared(self) -> bool:
        return all(name in self._declared for name in self.pipeline.graph_stages)

    def _require_known(self, stages: Iterable[str]) -> None:
        if unknown := [name for name in stages if name not in self._declared]:
            message = f"stage '{unknown[0]}': no replica is ready"
            raise ApiError(message, status=503, code="unavailable")


def cannot(who: str, task: str) -> ApiError:
    """`who` is the start of the sentence, up to its verb."""
    message = (
        f"{who} {_VERBS[task]}: that needs a stage with '{task}' in its openai_tasks, "
        f"and `output: {_MAKES[task]}` on it or on one after it"
    )
    if task == "embed":
        message += "; `chat` has that task with `hidden_states: true` in its args"
    return ApiError(message, "model", 404, "unsupported_task")
