"""Either of vLLM-Omni's formats as one flat map of settings for each stage."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stagemesh.pipeline.document import Document
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.vllm_omni.setting import Setting, Settings, overlay
from stagemesh.pipeline.yaml_reader import read_file

# Maps whose keys belong to the stage as if they were written in it. A later one wins.
_SECTIONS = ("runtime", "engine_args")
# Engine arguments that a deploy file may give once for all its stages.
_PIPELINE_WIDE = (
    "data_parallel_size",
    "distributed_executor_backend",
    "dtype",
    "enable_chunked_prefill",
    "enable_prefix_caching",
    "pipeline_parallel_size",
    "quantization",
    "trust_remote_code",
)
_MAX_FILES = 16


@dataclass
class Source:
    # The file as written, then those that it inherits from.
    files: list[Setting]
    # A deploy file, which leaves the topology to the checkpoint.
    placement_only: bool = True
    top: Settings = field(default_factory=dict)
    stages: dict[int, Settings] = field(default_factory=dict)


def is_foreign(data: Any) -> bool:
    if not isinstance(data, dict):
        return False
    stages = data.get("stages")
    by_id = isinstance(stages, list) and any(
        isinstance(each, dict) and "stage_id" in each for each in stages
    )
    return by_id or "stage_args" in data or "base_config" in data


def read_source(document: Document) -> Source:
    source = Source(_with_bases(document))
    for_cuda = []
    for file in reversed(source.files):
        top = file.map()
        if "stage_args" in top and "stages" in top:
            raise top["stages"].error("a file has `stage_args` or `stages`, not both")
        source.placement_only &= "stage_args" not in top
        if stages := top.pop("stage_args", None) or top.pop("stages", None):
            _add_stages(source, stages)
        if platforms := top.pop("platforms", None):
            if (cuda := platforms.map().get("cuda")) and (stages := cuda.map().get("stages")):
                for_cuda.append(stages)
            for other in platforms.children.values():
                if other is not cuda:
                    other.skip("of `platforms`, only `cuda` applies")
        runtime = top.pop("runtime").map() if "runtime" in top else {}
        source.top = overlay(source.top, overlay(top, runtime))
    for stages in for_cuda:
        _add_stages(source, stages)
    if not source.stages:
        raise document.error(("stage_args",), "the file lists no stages")
    shared = {name: source.top[name] for name in _PIPELINE_WIDE if name in source.top}
    source.stages = {id_: overlay(shared, each) for id_, each in sorted(source.stages.items())}
    return source


def _with_bases(document: Document) -> list[Setting]:
    files, paths = [Setting.of(document)], [Path(document.source)]
    while base := files[-1].map().get("base_config"):
        path = paths[-1].parent / base.text()
        if not os.path.isfile(path):
            raise base.error(f"`base_config` names {path}, which is not a file")
        if any(path.samefile(each) for each in paths) or len(paths) == _MAX_FILES:
            chain = " -> ".join(each.name for each in (*paths, path))
            raise base.error(f"`base_config` does not end: {chain}")
        paths.append(path)
        files.append(Setting.of(read_file(path)))
    return files


def _add_stages(source: Source, stages: Setting) -> None:
    seen: dict[int, Setting] = {}
    for entry in stages.maps():
        settings = _flattened(entry)
        if "stage_id" not in settings:
            raise PipelineError("a stage has no `stage_id`", entry.origin)
        given = settings["stage_id"]
        id_ = given.whole(0)
        if (first := seen.setdefault(id_, given)) is not given:
            raise given.error(f"duplicate `stage_id` {id_}; the first is at {first.origin}")
        source.stages[id_] = overlay(source.stages.get(id_, {}), settings)


def _flattened(entry: Setting) -> Settings:
    own = entry.map()
    extras = own.pop("engine_extras").map() if "engine_extras" in own else {}
    sections = [own.pop(name).map() for name in _SECTIONS if name in own]
    flat: Settings = {}
    for section in (extras, own, *sections):
        for name, setting in section.items():
            # The same thing under its older name.
            flat = overlay(flat, {"max_num_seqs" if name == "max_batch_size" else name: setting})
    return flat
