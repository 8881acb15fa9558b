"""Templates put a file's numbers and flags in quotes. A request has no such excuse."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Collection, Mapping
from typing import Any

from stagemesh.params import Param
from stagemesh.pipeline.fields import FLAGS, as_number
from stagemesh_services.engines.choice import has_vllm


def as_declared(declared: Mapping[str, Param], given: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _read(value, [declared[name].type]) if name in declared else value
        for name, value in given.items()
    }


def as_vllm_declares(given: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM reads some arguments before it checks them, and would take "false" as true."""
    if not has_vllm() or all(_read(value, (bool, int)) is value for value in given.values()):
        return dict(given)
    from vllm.engine.arg_utils import AsyncEngineArgs  # It takes seconds.

    hints = {field.name: field.type for field in dataclasses.fields(AsyncEngineArgs)}
    return {
        name: _read(value, typing.get_args(hints.get(name)) or [hints.get(name)])
        for name, value in given.items()
    }


def _read(value: Any, types: Collection[Any]) -> Any:
    """Text as the number or the flag that it spells, if one of `types` is that and none is text."""
    if not isinstance(value, str) or str in types:
        return value
    if bool in types and (word := value.strip().lower()) in FLAGS:
        return FLAGS[word]
    return as_number(value) if int in types or float in types else value
