"""What a model family may import, beside `stagemesh`. Every name here is a promise for good.

A name is imported when it is first used, so a stage that needs no torch loads none.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stagemesh_services.engines.cuda_graph import graphed as graphed
    from stagemesh_services.engines.device import prepack_linears as prepack_linears
    from stagemesh_services.kit.chat_model import ChatModel as ChatModel
    from stagemesh_services.kit.checkpoint import Checkpoint as Checkpoint
    from stagemesh_services.kit.codec.decoder import CodecDecoder as CodecDecoder
    from stagemesh_services.kit.codec.predictor import CodePredictor as CodePredictor
    from stagemesh_services.kit.encoder import Encoder as Encoder
    from stagemesh_services.kit.frames import FramePlugin as FramePlugin
    from stagemesh_services.kit.frames import pick as pick
    from stagemesh_services.kit.hub import Snapshot as Snapshot
    from stagemesh_services.kit.hub import hub_files as hub_files
    from stagemesh_services.kit.kernels import kernels_for as kernels_for
    from stagemesh_services.kit.language_model import CausalModel as CausalModel
    from stagemesh_services.kit.language_model import LanguageModel as LanguageModel
    from stagemesh_services.kit.media_cache import MediaCache as MediaCache
    from stagemesh_services.kit.past import Past as Past
    from stagemesh_services.kit.prompt import Prompt as Prompt
    from stagemesh_services.kit.template import render as render
    from stagemesh_services.kit.template import tokenize as tokenize
    from stagemesh_services.kit.text import text_chunks as text_chunks
    from stagemesh_services.kit.text_rules import TextRules as TextRules
    from stagemesh_services.kit.vocoder import Vocoder as Vocoder
    from stagemesh_services.media.audio import Windows as Windows
    from stagemesh_services.media.audio import quietest_point as quietest_point
    from stagemesh_services.media.images import decode_image as decode_image
    from stagemesh_services.media.images import encode_png as encode_png
    from stagemesh_services.media.sentences import Splitter as Splitter
    from stagemesh_services.media.sentences import forced_cut as forced_cut
    from stagemesh_services.media.video import Clip as Clip
    from stagemesh_services.worker.in_process import run_stage as run_stage

_MODULES = {
    "ChatModel": "kit.chat_model",
    "Encoder": "kit.encoder",
    "FramePlugin": "kit.frames",
    "pick": "kit.frames",
    "CausalModel": "kit.language_model",
    "LanguageModel": "kit.language_model",
    "MediaCache": "kit.media_cache",
    "Prompt": "kit.prompt",
    "Vocoder": "kit.vocoder",
    "Past": "kit.past",
    "CodecDecoder": "kit.codec.decoder",
    "CodePredictor": "kit.codec.predictor",
    "kernels_for": "kit.kernels",
    "graphed": "engines.cuda_graph",
    "prepack_linears": "engines.device",
    "Checkpoint": "kit.checkpoint",
    "hub_files": "kit.hub",
    "Snapshot": "kit.hub",
    "text_chunks": "kit.text",
    "TextRules": "kit.text_rules",
    "render": "kit.template",
    "tokenize": "kit.template",
    "Windows": "media.audio",
    "quietest_point": "media.audio",
    "decode_image": "media.images",
    "encode_png": "media.images",
    "Clip": "media.video",
    "Splitter": "media.sentences",
    "forced_cut": "media.sentences",
    "run_stage": "worker.in_process",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"stagemesh_services.{_MODULES[name]}"), name)
