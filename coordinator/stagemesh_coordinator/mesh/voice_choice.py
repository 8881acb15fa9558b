"""The one place where a voice's name becomes a preset or a recording, by whichever door it came."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from stagemesh.errors import invalid, unknown_name
from stagemesh.v1.chunk_pb2 import Value
from stagemesh.wire.values import Encoder
from stagemesh_coordinator.mesh.declared import Takes
from stagemesh_coordinator.mesh.request import Opening
from stagemesh_coordinator.mesh.served import ServedPipeline
from stagemesh_coordinator.mesh.voice_store import VoiceStore, key_of

# Programs written for OpenAI must name one of these. Its first six come first, since more programs
# offer them. Add only at the end: a name's place decides whose voice it is.
_OPENAI_VOICES = (
    *("alloy", "echo", "fable", "onyx", "nova", "shimmer"),
    *("ash", "ballad", "coral", "sage", "verse", "marin", "cedar"),
)
DEFAULT = _OPENAI_VOICES[0]
# What programs written for vLLM-Omni and SGLang-Omni call it.
PEERS_DEFAULT = "default"
VOICE_PARAMS = ("voice", "ref_audio", "ref_text")


def preset(name: str, presets: Sequence[Any]) -> Any:
    """The stage's own spelling of the name, or None."""
    if name in presets:
        return name
    key = key_of(name)
    return next((each for each in presets if key_of(str(each)) == key), None)


def stock_name(name: str) -> str | None:
    """Our spelling, if it is one of OpenAI's names."""
    return DEFAULT if key_of(name) == PEERS_DEFAULT else preset(name, _OPENAI_VOICES)


def dealt(stock: str, presets: Sequence[Any]) -> dict[str, Any]:
    """The parameter for the preset that one of OpenAI's names means. The default needs none."""
    place = _OPENAI_VOICES.index(stock)
    return {"voice": presets[place % len(presets)]} if presets and place else {}


async def put_voices(request: Opening, served: ServedPipeline, store: VoiceStore) -> None:
    """Changes the params of the request's stages that have voices."""
    for stage in served.pipeline.stages:
        takes = served.declared[stage]
        if takes.clones and stage in served.plan(request).sources:
            fields = request.params[stage].fields
            given = {name: _plain(fields[name]) for name in VOICE_PARAMS if name in fields}
            chosen = await cloning_params(given, takes, store)
            fields.pop("voice", None)
            Encoder().fields(chosen, fields)
        elif takes.presets and stage in request.params:
            value = request.params[stage].fields.get("voice")
            if value is not None and (own := preset(value.string_value, takes.presets)):
                value.string_value = own


async def cloning_params(
    given: Mapping[str, Any], takes: Takes, store: VoiceStore
) -> dict[str, Any]:
    """What a stage that clones gets in place of the `voice` in `given`."""
    name, has_recording = given.get("voice"), given.get("ref_audio") is not None
    if not isinstance(name, str | None):
        raise invalid("'voice' must be a name", "voice")
    if name is not None and (own := preset(name, takes.presets)):
        return {"voice": own}
    stock = DEFAULT if name is None else stock_name(name)
    wanted = stock or name or ""
    # OpenAI's clients cannot leave the voice out, so beside a recording its names mean nothing.
    if has_recording and stock:
        return {}
    if voice := await store.get(wanted):
        if has_recording:
            raise invalid("give either a registered 'voice' or 'ref_audio', not both", "voice")
        if given.get("ref_text") not in (None, ""):
            why = f"the voice {voice.name!r} has its own recording"
            raise invalid(f"'ref_text' goes only with 'ref_audio', and {why}", "ref_text")
        # Also when it is empty, or the stage's default would be taken for this recording's words.
        text = {"ref_text": given.get("ref_text") if given.get("ref_text") == "" else voice.text}
        return {"ref_audio": voice.recording} | (text if "ref_text" in takes.names else {})
    if stock:
        return dealt(stock, takes.presets)
    if "voice" in takes.names and not takes.presets:  # Only the stage knows them.
        return {"voice": name}
    message = unknown_name("voice", wanted, [*takes.presets, *await store.names()])
    if not store.is_durable:
        message += " (a coordinator without --voices knows only those registered with it)"
    raise invalid(message, "voice")


def _plain(value: Value) -> Any:
    """A string as it is. Of anything else, only that it is there: a recording is not copied."""
    kind = value.WhichOneof("kind")
    return value.string_value if kind == "string_value" else kind and True
