"""Which stages and edges a file stands for, before their settings are applied."""

from __future__ import annotations

import copy
import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagemesh.chunk import CLIENT, INPUT
from stagemesh.pipeline import checkpoint
from stagemesh.pipeline.build import build_pipeline
from stagemesh.pipeline.document import Document
from stagemesh.pipeline.errors import Origin
from stagemesh.pipeline.fields import as_number, shown
from stagemesh.pipeline.importing import UNIMPLEMENTED
from stagemesh.pipeline.spec import OUTPUT_TYPES
from stagemesh.pipeline.vllm_omni import table
from stagemesh.pipeline.vllm_omni.setting import Setting, Settings
from stagemesh.pipeline.vllm_omni.source import Source
from stagemesh.pipeline.yaml_reader import read_file

_FUNCTIONS = {
    "send": "custom_process_next_stage_input_func",
    "receive": "custom_process_input_func",
}


@dataclass
class Node:
    name: str
    settings: Settings
    # None for a stage that we do not have.
    row: table.StageRow | None
    model: table.ModelRow | None = None


def registered_topology(source: Source, pipeline: Path) -> tuple[Document, dict[int, Node]]:
    """A deploy file's: our pipeline for the checkpoint, whose stages count from 0."""
    document = read_file(pipeline)
    stages = build_pipeline(document, None).graph_stages
    names = [name for name in document.data["stages"] if name in stages]
    for written in document.data["stages"].values():
        written.pop("cpu_weights", None)  # The user's file has not asked for less precision.
    for id_, settings in source.stages.items():
        if id_ >= len(names):
            raise settings["stage_id"].error(
                f"there is no stage {id_}; this model's are "
                + ", ".join(f"{index} ({name})" for index, name in enumerate(names))
            )
    nodes = {
        id_: Node(name, source.stages.get(id_, {}), table.table().stage_using(stages[name].uses))
        for id_, name in enumerate(names)
    }
    if edges := source.top.pop("edges", None):
        edges.skip("the checkpoint's pipeline sets the edges")
    return document, nodes


def written_topology(source: Source, model: str | None) -> tuple[Document, dict[int, Node]]:
    """That of a `stage_args` file, or a chain for a deploy file that has no pipeline here."""
    file = source.files[0].origin.source
    document = Document({"stages": {}, "edges": []}, file)
    document.origins[("stages",)] = next(iter(source.stages.values()))["stage_id"].origin
    nodes = {id_: _add_stage(document, source, id_, model) for id_ in source.stages}
    for (producer, consumer), origin in _pairs(source).items():
        edge = {"from": nodes[producer].name, "to": nodes[consumer].name}
        keys = ("edges", len(document.data["edges"]))
        document.set(keys, edge, origin)
        for end, node in (("send", nodes[producer]), ("receive", nodes[consumer])):
            if function := node.settings.get(_FUNCTIONS[end]):
                for key, value in _transform(end, function, node).items():
                    document.set((*keys, key), value, function.origin)
    for node in nodes.values():
        for name in _FUNCTIONS.values():
            if function := node.settings.get(name):
                function.skip("the stage has no edge on that side")
    _add_fixed_edges(document, nodes)
    return document, nodes


def _add_stage(document: Document, source: Source, id_: int, model: str | None) -> Node:
    settings = source.stages[id_]
    roles = [_text(each, "model_stage") for each in source.stages.values()]
    role = _text(settings, "model_stage")
    # As where prefill and decode are two stages, which here is not the same model twice.
    repeated = roles.count(role) > 1
    name = re.sub(r"[^A-Za-z0-9_-]", "_", role)[:50]
    if not name[:1].isalpha() or name in (INPUT, CLIENT):
        name = f"stage_{id_}"
    if (repeated and name != f"stage_{id_}") or name in document.data["stages"]:
        name = f"{name}_{id_}"

    architecture = _text(settings, "model_arch")
    kinds = [architecture] if architecture else []
    if not kinds and model:
        kinds = checkpoint.kinds_of(model)
    row = None
    found = None if source.placement_only else table.table().model(kinds)
    if found and not repeated:
        if len(found.stages) > 1:
            row = found.stages.get(role)
        elif len(source.stages) == 1:
            (row,) = found.stages.values()

    origin = (settings.get("model_arch") or settings["stage_id"]).origin
    stage = copy.deepcopy(row.fixed) if row else {}
    stage["uses"] = row.uses if row else _unimplemented(".".join([*kinds[:1], name]))
    document.set(("stages", name), stage, settings["stage_id"].origin)
    document.origins["stages", name, "uses"] = origin
    if output := _output(settings):
        stage["output"] = output
    elif source.placement_only and id_ == max(source.stages):
        stage["output"] = "data"
    return Node(name, settings, row, found)


def _text(settings: Settings, name: str) -> str:
    return settings[name].text() if name in settings else ""


def _unimplemented(name: str) -> str:
    return UNIMPLEMENTED + re.sub(r"[^\w.-]", "_", name)


def _output(settings: Settings) -> str | None:
    final, kind = settings.get("final_output"), settings.get("final_output_type")
    if not (final and final.flag()):
        if kind:
            kind.skip("`final_output` is not true")
        return None
    if kind is None:
        return "data"
    if str(kind.value).strip().lower() in OUTPUT_TYPES:
        return kind.text().lower()
    kind.skip(f"the types are {', '.join(OUTPUT_TYPES)}, so clients get this as data")
    return "data"


def _pairs(source: Source) -> dict[tuple[int, int], Origin]:
    def stage_id(given: Any, where: Setting) -> int:
        if type(id_ := as_number(given)) is not int or id_ not in source.stages:
            known = ", ".join(map(str, source.stages))
            raise where.error(f"no stage has the `stage_id` {shown(given)}; there are {known}")
        return id_

    pairs: dict[tuple[int, int], Origin] = {}
    for edge in source.top["edges"].maps() if "edges" in source.top else ():
        ends = edge.map()
        if not {"from", "to"} <= set(ends):
            raise edge.error("an edge needs `from` and `to`")
        producer, consumer = (stage_id(ends[end].take(), ends[end]) for end in ("from", "to"))
        pairs.setdefault((producer, consumer), edge.origin)
    for id_, settings in source.stages.items():
        for given in filter(None, map(settings.get, ("engine_input_source", "input_sources"))):
            for each in given.take() if isinstance(given.value, list) else [given.take()]:
                pairs.setdefault((stage_id(each, given), id_), given.origin)
    if source.placement_only and not pairs:
        for producer, consumer in itertools.pairwise(source.stages):
            pairs[producer, consumer] = source.stages[consumer]["stage_id"].origin
    return pairs


def _transform(end: str, function: Setting, node: Node) -> dict[str, Any]:
    """The keys that the edge gets. The function itself is never imported."""
    path = function.value
    ours = None
    if isinstance(path, str) and path.startswith("vllm_omni.") and node.model:
        ours = node.model.transforms.get(".".join(path.split(".")[-2:]))
    if ours:
        function.take()
        return {end: copy.deepcopy(ours)}
    keys: dict[str, Any] = {} if ours == "" else {end: _unimplemented(function.text())}
    if end == "send" and function.value.endswith("_full_payload"):
        function.take()
        keys["stream"] = False
    function.skip("built into the stages")
    return keys


def _add_fixed_edges(document: Document, nodes: dict[int, Node]) -> None:
    edges = document.data["edges"]
    for node in nodes.values():
        for fixed in copy.deepcopy(node.model.edges if node.model and node.row else []):
            ends = (fixed["from"], fixed["to"])
            if ends[1] != node.name or ends[0] not in (INPUT, *document.data["stages"]):
                continue
            if same := [edge for edge in edges if (edge["from"], edge["to"]) == ends]:
                same[0].update(fixed | same[0])
            else:
                edges.append(fixed)
