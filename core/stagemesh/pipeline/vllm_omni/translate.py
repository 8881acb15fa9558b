"""A vLLM-Omni file to a pipeline's Document, whose values keep the lines that they came from."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stagemesh.chunk import INPUT
from stagemesh.pipeline import checkpoint
from stagemesh.pipeline.build import MAX_REPLICAS
from stagemesh.pipeline.document import Document
from stagemesh.pipeline.fields import as_number
from stagemesh.pipeline.spec import Ignored
from stagemesh.pipeline.vllm_omni import table
from stagemesh.pipeline.vllm_omni.setting import Setting, Settings
from stagemesh.pipeline.vllm_omni.source import Source, read_source
from stagemesh.pipeline.vllm_omni.topology import Node, registered_topology, written_topology

_SAMPLING = "default_sampling_params"
# What a stage's settings say about the mesh. The rest are for its engine.
_STRUCTURE = (
    "async_chunk",
    "custom_process_input_func",
    "custom_process_next_stage_input_func",
    _SAMPLING,
    "devices",
    "engine_input_source",
    "final_output",
    "final_output_type",
    "input_sources",
    "model",
    "model_arch",
    "model_stage",
    "num_replicas",
    "stage_id",
)


class Translation(NamedTuple):
    document: Document
    ignored: tuple[Ignored, ...]
    # The pipeline file that gave a deploy file its stages.
    registered: Path | None


def translate(written: Document, model: str | None, cpu: bool) -> Translation:
    source = read_source(written)
    registered = _registered_pipeline(source, model) if source.placement_only else None
    if registered:
        document, nodes = registered_topology(source, registered)
    else:
        document, nodes = written_topology(source, model)
    if model:
        checkpoint.use_checkpoint(document, model)
    for node in nodes.values():
        if own := node.settings.get("model"):
            document.set(("stages", node.name, "model"), own.text(), own.origin)
        # A stage that is yet to be written gets it among its `args`.
        if node.row and (revision := node.settings.get("revision")):
            document.set(("stages", node.name, "revision"), revision.take(), revision.origin)
        _place(document, node)
        if cpu and (parallel := node.settings.pop("tensor_parallel_size", None)):
            parallel.skip("the stage runs on the CPU")
        _pass_to_vllm(document, node, cpu)
        _configure(document, node, source)
    _stream(document, nodes, source)
    return Translation(document, tuple(_ignored(source)), registered)


def _registered_pipeline(source: Source, model: str | None) -> Path | None:
    # Upstream's pipelines are named for a `model_type`, and this key outranks the checkpoint.
    if named := source.top.get("pipeline"):
        return checkpoint.registered_pipeline([named.text()])
    return checkpoint.registered_pipeline(checkpoint.kinds_of(model)) if model else None


def _place(document: Document, node: Node) -> None:
    keys, count = ("stages", node.name), 1
    if replicas := node.settings.get("num_replicas"):
        if (count := replicas.whole(1)) > MAX_REPLICAS:
            raise replicas.wrong(f"at most {MAX_REPLICAS}")
        document.set((*keys, "replicas"), count, replicas.origin)
    if devices := node.settings.get("devices"):
        given = devices.take()
        text = ",".join(map(str, given)) if isinstance(given, list) else str(given)
        each = _per_replica(text, count, node.settings) if count > 1 else text
        document.set((*keys, "devices"), each, devices.origin)


def _per_replica(text: str, replicas: int, settings: Settings) -> str | list[str]:
    gpus = [as_number(each.strip()) for each in text.split(",")]
    if not all(isinstance(gpu, int) for gpu in gpus):
        return text
    parallel = settings.get("tensor_parallel_size")
    width = len(gpus)
    if width == (as_number(parallel.value) if parallel else 1):
        if max(gpus) >= width:
            return text
        # Upstream reads the first GPUs as a pattern that each further replica shifts along.
        gpus = [gpu + index * width for index in range(replicas) for gpu in gpus]
    width, left = divmod(len(gpus), replicas)
    if left:
        message = f"{len(gpus)} `devices` cannot be divided among {replicas} replicas"
        raise settings["devices"].error(message)
    return [",".join(map(str, gpus[at : at + width])) for at in range(0, len(gpus), width)]


def _pass_to_vllm(document: Document, node: Node, cpu: bool) -> None:
    devices = node.settings.get("devices")
    on_gpu = not cpu and devices and any(map(str.isdigit, str(devices.value)))
    for name in node.row.vllm_args if node.row else ():
        if (setting := node.settings.get(name)) is None:
            continue
        if on_gpu:
            value = table.table().value(name, setting)
            document.set(("stages", node.name, "args", name), value, setting.origin)
            document.set(("stages", node.name, "engine"), "vllm", setting.origin)
        else:
            setting.skip("it is for vLLM, and applies only where `devices` names a GPU")


def _configure(document: Document, node: Node, source: Source) -> None:
    """Engine arguments become `args`, and sampling parameters `params`."""
    general = table.table()
    engine = {name: each for name, each in node.settings.items() if name not in _STRUCTURE}
    sampling = node.settings[_SAMPLING].map() if _SAMPLING in node.settings else {}
    # Whoever writes the missing stage gets all that could mean something to it.
    row = node.row or table.StageRow(
        "",
        args={name: name for name in engine if name not in general.reasons}
        | {"max_num_seqs": "max_batch_size"},
        params={name: name for name in sampling if name not in general.reasons},
    )
    everything = _dotted(engine | _connector(node, source))
    for section, names, given in (
        ("args", row.args, everything),
        ("params", row.params, everything | sampling),
    ):
        for theirs, ours in names.items():
            if setting := given.get(theirs):
                value = general.value(theirs, setting)
                document.set(("stages", node.name, section, ours), value, setting.origin)
    for what, given, known in (
        ("argument", engine, [*row.args, *row.vllm_args, *_STRUCTURE]),
        ("parameter", sampling, [*row.params]),
    ):
        for name, setting in given.items():
            reason = row.reasons.get(name) or general.reasons.get(name)
            near = difflib.get_close_matches(name, known, n=1, cutoff=0.85)
            hint = f"; did you mean '{near[0]}'?" if near else ""
            setting.skip(reason or f"`{row.uses}` has no such {what}{hint}")


def _connector(node: Node, source: Source) -> Settings:
    """Upstream keeps a vocoder's chunk sizes in the connector that feeds it."""
    given = source.top.get("connectors")
    # As a list, they have no names for a stage to refer to.
    connectors = given.map() if given and not isinstance(given.value, list) else {}
    inbound = node.settings["input_connectors"].map() if "input_connectors" in node.settings else {}
    for name in inbound.values():
        if (found := connectors.get(str(name.value))) and (extra := found.map().get("extra")):
            return {"connector": extra}
    return {}


def _dotted(settings: Settings) -> Settings:
    """With the keys of each map too, as `map.key`."""
    maps = {name: each.map() for name, each in settings.items() if isinstance(each.value, dict)}
    return settings | {f"{name}.{key}": each for name in maps for key, each in maps[name].items()}


def _stream(document: Document, nodes: dict[int, Node], source: Source) -> None:
    """An edge streams unless the file says that it does not."""
    by_name = {node.name: node for node in nodes.values()}
    windows = {}
    for written in source.top["edges"].maps() if "edges" in source.top else ():
        if window := written.map().get("window_size"):
            ends = (nodes[as_number(written.value[end])].name for end in ("from", "to"))
            windows[tuple(ends)] = window
    for edge in document.data.get("edges") or ():
        if edge["from"] == INPUT or "stream" in edge:
            continue
        holders = (by_name[edge["from"]].settings, by_name[edge["to"]].settings, source.top)
        flags = [holder["async_chunk"].flag() for holder in holders if "async_chunk" in holder]
        window = windows.get((edge["from"], edge["to"]))
        if flags:
            edge["stream"] = all(flags)
            if window:
                window.skip("`async_chunk` decides whether the edge streams")
        elif window and str(window.value) == "-1":
            window.take()
            edge["stream"] = False


def _ignored(source: Source) -> Iterator[Ignored]:
    reasons = table.table().reasons
    for file in source.files:
        for leaf in file.leaves():
            if not leaf.taken:
                named = (reasons[key] for key in leaf.keys if key in reasons)
                reason = leaf.reason or next(named, _fallback(leaf))
                yield Ignored(".".join(map(str, leaf.keys)), reason, leaf.origin)


def _fallback(leaf: Setting) -> str:
    return "it is empty" if leaf.value in (None, {}, []) else "nothing here reads it"
