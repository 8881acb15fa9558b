"""A Document to a Pipeline: every key read and checked."""

from __future__ import annotations

import dataclasses
import difflib
import re
from pathlib import Path
from typing import Any

from stagemesh.chunk import CLIENT, CONTENT_FIELDS, INPUT, is_field
from stagemesh.errors import unknown_name
from stagemesh.pipeline import graph
from stagemesh.pipeline.document import Document, Keys
from stagemesh.pipeline.errors import Origin
from stagemesh.pipeline.fields import Fields, as_number, shown
from stagemesh.pipeline.spec import (
    CPU_WEIGHTS,
    ENGINES,
    OUTPUT_TYPES,
    CodeSpec,
    Edge,
    Limits,
    Pipeline,
    Stage,
)

VERSION = 1
MAX_REPLICAS = 1024

_TOP_KEYS = ("stages", "edges", "name", "limits", "version")
_STAGE_KEYS = (
    "uses",
    "model",
    "revision",
    "engine",
    "cpu_weights",
    "plugin",
    "devices",
    "replicas",
    "args",
    "params",
    "output",
    "address",
    "standalone",
)
_EDGE_KEYS = ("from", "to", "only", "send", "receive", "stream")

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,62}")
_USES = re.compile(r"[\w.-]+|[\w-]+(\.[\w-]+)*:\w+(\.\w+)*")
_ADDRESS = re.compile(r"([A-Za-z0-9_][A-Za-z0-9_.-]*|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})")
_GPU = re.compile(r"(?:cuda:)?([0-9]{1,4})")


def build_pipeline(document: Document, folder: Path | None, name: str = "pipeline") -> Pipeline:
    """`name` is for a document that gives none."""
    _check_version(document)
    top = Fields(document, (), "a pipeline", _TOP_KEYS)
    top.count("version", VERSION)
    mentions: dict[str, Origin] = {}
    stages = _stages(top, mentions)
    edges = _edges(top, stages, mentions)
    stages = graph.checked_order(document, stages, edges)
    return Pipeline(
        name=top.text("name") or name,
        stages=stages,
        edges=graph.with_input_edges(stages, edges),
        limits=_limits(top),
        folder=folder,
        mentions=mentions,
        document=document,
    )


def _check_version(document: Document) -> None:
    # Before anything else, since a newer file has keys that are unknown here.
    version = as_number(document.data.get("version")) if isinstance(document.data, dict) else None
    if type(version) is int and version > VERSION:
        raise document.error(
            ("version",),
            f"this is a version {version} pipeline and this stagemesh reads version {VERSION};"
            " upgrade stagemesh",
        )


def _limits(top: Fields) -> Limits:
    if top.get("limits") is None:
        return Limits()
    defaults = dataclasses.asdict(Limits())
    fields = Fields(top.document, ("limits",), "limits", list(defaults))
    limits: dict[str, Any] = {
        key: fields.seconds(key, value) if isinstance(value, float) else fields.count(key, value)
        for key, value in defaults.items()
        if key != "max_wait"
    }
    return Limits(**limits, max_wait=fields.optional_wait("max_wait"))


def _stages(top: Fields, mentions: dict[str, Origin]) -> dict[str, Stage]:
    given = top.get("stages")
    if not isinstance(given, dict) or not given:
        raise top.wrong("stages", "a map of stages by name")
    stages: dict[str, Stage] = {}
    lowered: dict[str, str] = {}
    for name in given:
        if name in (INPUT, CLIENT):
            raise top.error("stages", f"'{name}' stands for the client; rename this stage", name)
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            rule = "start with a letter and use at most 63 ASCII letters, digits, _ and -"
            raise top.error("stages", f"{shown(name)} cannot name a stage; {rule}", name)
        # Outputs are saved under their stage's name, on file systems that may ignore case.
        if (twin := lowered.setdefault(name.lower(), name)) != name:
            raise top.error("stages", f"stages '{twin}' and '{name}' differ only in case", name)
        fields = Fields(top.document, ("stages", name), f"stage '{name}'", _STAGE_KEYS)
        # A misspelt name after --set makes a new stage.
        if fields.get("uses") is None and (meant := difflib.get_close_matches(name, stages, n=1)):
            raise fields.error("uses", f"`uses` is missing; did you mean stage '{meant[0]}'?")
        output, output_only = _output(fields)
        stages[name] = Stage(
            name=name,
            uses=_uses(fields, "uses", mentions),
            model=fields.text("model"),
            revision=fields.text("revision"),
            engine=fields.choice("engine", ENGINES) or "auto",
            cpu_weights=fields.choice("cpu_weights", CPU_WEIGHTS) or "float",
            devices=_devices(fields),
            args=fields.values("args"),
            params=fields.values("params"),
            output=output,
            output_only=output_only,
            addresses=_addresses(fields),
            plugin=_transform(fields, "plugin", mentions),
            standalone=fields.flag("standalone", False),
        )
    return stages


def _uses(fields: Fields, key: str, mentions: dict[str, Origin]) -> str:
    uses = fields.required_text(key)
    if not _USES.fullmatch(uses):
        raise fields.wrong(key, "a built-in name or module:name, such as my_stages:shout")
    mentions.setdefault(uses, fields.document.origin((*fields.keys, key)))
    return uses


def _output(stage: Fields) -> tuple[str | None, tuple[str, ...] | None]:
    if not isinstance(stage.get("output"), dict):
        return stage.choice("output", OUTPUT_TYPES), None
    keys: Keys = (*stage.keys, "output")
    fields = Fields(stage.document, keys, f"`output` of {stage.what}", ("type", "only"))
    fields.required_text("type")
    return fields.choice("type", OUTPUT_TYPES), _only(fields)


def _only(fields: Fields) -> tuple[str, ...] | None:
    only, known = fields.texts("only"), (*CONTENT_FIELDS, "data.NAME")
    for index, name in enumerate(only):
        if not is_field(name):
            raise fields.error("only", unknown_name("field", name, known), index)
    return only or None


def _devices(fields: Fields) -> tuple[str, ...]:
    given = fields.get("devices")
    if not isinstance(given, list):
        device = "auto" if given is None else _device(fields, given)
        return (device,) * fields.count("replicas", 1, MAX_REPLICAS)
    if not 1 <= len(given) <= MAX_REPLICAS:
        raise fields.error("devices", f"`devices` must list 1 to {MAX_REPLICAS} replicas")
    replicas = fields.count("replicas", len(given), MAX_REPLICAS)
    if replicas != len(given):
        raise fields.error(
            "replicas",
            f"`replicas` is {replicas} but `devices` lists {len(given)}; a list has one entry per"
            ' replica, and "0,1" gives one replica two GPUs',
        )
    return tuple(_device(fields, each) for each in given)


def _device(fields: Fields, given: Any) -> str:
    text = (",".join(map(str, given)) if isinstance(given, list) else str(given)).strip().lower()
    if text in ("auto", "cpu"):
        return text
    parts = ["0"] if text == "cuda" else text.split(",")
    indices = {int(found[1]): None for part in parts if (found := _GPU.fullmatch(part.strip()))}
    if len(indices) != len(parts):
        raise fields.error(
            "devices",
            f'`devices` takes auto, cpu or distinct GPU indices such as "0,1", not {shown(given)}',
        )
    return ",".join(map(str, indices))


def _addresses(fields: Fields) -> tuple[str, ...]:
    if isinstance(fields.get("address"), int):
        raise fields.wrong("address", "HOST:PORT")
    addresses = fields.texts("address")
    for index, address in enumerate(addresses):
        found = _ADDRESS.fullmatch(address)
        if not found or not 1 <= int(found[2]) <= 65535:
            message = f"`address` must be HOST:PORT, such as think:50052, not {shown(address)}"
            raise fields.error("address", message, index)
    return addresses


def _edges(top: Fields, stages: dict[str, Stage], mentions: dict[str, Origin]) -> list[Edge]:
    given = top.get("edges")
    if not isinstance(given, list | None):
        raise top.wrong("edges", "a list")
    return [
        _edge(Fields(top.document, ("edges", index), "an edge", _EDGE_KEYS), stages, mentions)
        for index in range(len(given or ()))
    ]


def _edge(fields: Fields, stages: dict[str, Stage], mentions: dict[str, Origin]) -> Edge:
    source, target = fields.required_text("from"), fields.required_text("to")
    fields.what = f"edge {source} -> {target}"
    if source == CLIENT:
        raise fields.error("from", f"what the client sends comes from '{INPUT}'")
    if source != INPUT and source not in stages:
        raise fields.error("from", unknown_name("stage", source, [INPUT, *stages]))
    if target in (INPUT, CLIENT):
        raise fields.error("to", "no edge leads to the client; give the stage an `output`")
    if target not in stages:
        raise fields.error("to", unknown_name("stage", target, stages))
    if source == target:
        raise fields.error("to", "a stage cannot feed itself")
    for key, name in (("from", source), ("to", target)):
        if name != INPUT and stages[name].standalone:
            raise fields.error(key, f"stage '{name}' is `standalone`, so it can have no edges")
    if source == INPUT and fields.get("send") is not None:
        raise fields.error(
            "send", "`send` would run in the coordinator, which runs no user code; use `receive`"
        )
    return Edge(
        source=source,
        target=target,
        only=_only(fields),
        send=_transform(fields, "send", mentions),
        receive=_transform(fields, "receive", mentions),
        stream=fields.flag("stream", True),
    )


def _transform(owner: Fields, key: str, mentions: dict[str, Origin]) -> CodeSpec | None:
    if owner.get(key) is None:
        return None
    if isinstance(owner.get(key), str):
        return CodeSpec(_uses(owner, key, mentions))
    keys: Keys = (*owner.keys, key)
    fields = Fields(owner.document, keys, f"`{key}` of {owner.what}", ("uses", "args"))
    return CodeSpec(_uses(fields, "uses", mentions), fields.values("args"))
