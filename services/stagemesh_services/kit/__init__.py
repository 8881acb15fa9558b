"""What a model family may import, beside `stagemesh`. Every name here is a promise for good.

A name is imported when it is first used, so a stage that needs no torch loads none.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stagemesh_services.media.images import decode_image as decode_image
    from stagemesh_services.media.images import encode_png as encode_png

_MODULES = {
    "decode_image": "media.images",
    "encode_png": "media.images",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"stagemesh_services.{_MODULES[name]}"), name)
