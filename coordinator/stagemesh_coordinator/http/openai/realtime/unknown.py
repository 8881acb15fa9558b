"""Refuses the fields that the protocol does not have."""

from __future__ import annotations

from stagemesh_coordinator.tasks.errors import unsupported
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.options import refuse_typo


def refuse_unknown(fields: BodyFields, *known: str) -> None:
    """For an object whose other fields no stage would get, so that they could only be dropped."""
    for name in fields.rest:
        if name not in known:
            refuse_typo(name, known, fields.path(name))
            raise unsupported(fields.path(name), f"the fields here are {', '.join(known)}")
