"""What `stagemesh run` makes of a request's output: files, a timeline, or JSON."""

from __future__ import annotations

import json
import mimetypes
import wave
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stagemesh.chunk import Chunk
from stagemesh.media import Audio
from stagemesh.v1.mesh_pb2 import StageSummary, Summary
from stagemesh_coordinator.cli.table import table
from stagemesh_coordinator.tasks.progress import steps_of

_BAR_WIDTH = 30
_USUAL = {"prompt_tokens", "progress", "preview"}


@dataclass
class _Output:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    data: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str = ""
    audio_seconds: float = 0
    images: int = 0
    videos: int = 0
    files: list[str] = field(default_factory=list)
    previews: list[str] = field(default_factory=list)


class Results:
    """Writes files as chunks arrive, so a request that fails keeps what it had made."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._outputs: dict[str, _Output] = defaultdict(_Output)
        self._waves: dict[tuple[str, int, int], wave.Wave_write] = {}

    def add(self, chunk: Chunk) -> None:
        name, output = chunk.source, self._outputs[chunk.source]
        if chunk.text and self._folder:
            if not output.text:
                self._write(name, ".txt", b"")
            with (self._folder / f"{name}.txt").open("ab") as file:
                file.write(chunk.text.encode())
        output.text += chunk.text
        output.token_ids += chunk.token_ids
        output.finish_reason = chunk.finish_reason or output.finish_reason
        if chunk.data:
            output.data.append(chunk.data)
        if steps_of(chunk) and isinstance(preview := chunk.data.get("preview"), bytes):
            self._write(f"{name}.preview", ".png", preview, output.previews)
        if chunk.audio is not None:
            self._add_audio(name, chunk.audio)
        if chunk.image is not None:
            output.images += 1
            suffix = mimetypes.guess_extension(chunk.image.mime_type) or ".png"
            self._write(name, suffix, chunk.image.data)
        if chunk.video is not None:
            output.videos += 1
            suffix = mimetypes.guess_extension(chunk.video.mime_type) or ".mp4"
            self._write(name, suffix, chunk.video.data)

    def _add_audio(self, name: str, audio: Audio) -> None:
        if audio.file or not audio.sample_rate:
            self._write(name, ".wav" if audio.file.startswith(b"RIFF") else ".audio", audio.file)
            return
        self._outputs[name].audio_seconds += len(audio.pcm) / 2 / audio.channels / audio.sample_rate
        key = (name, audio.sample_rate, audio.channels)
        if key not in self._waves and (path := self._write(name, ".wav", b"")):
            self._waves[key] = wave.open(str(path), "wb")  # noqa: SIM115 - see close()
            self._waves[key].setparams((audio.channels, 2, audio.sample_rate, 0, "NONE", ""))
        if key in self._waves:
            self._waves[key].writeframes(audio.pcm)

    def _write(
        self, name: str, suffix: str, data: bytes, files: list[str] | None = None
    ) -> Path | None:
        """A stage's second file of one kind is <stage>.2.png, and so on."""
        if self._folder is None:
            return None
        files = self._outputs[name].files if files is None else files
        number = 1 + sum(file.endswith(suffix) for file in files)
        path = self._folder / (f"{name}.{number}{suffix}" if number > 1 else name + suffix)
        path.write_bytes(data)
        files.append(str(path))
        return path

    def close(self) -> None:
        for file in self._waves.values():
            file.close()

    def notes(self) -> list[str]:
        notes = []
        for name, output in self._outputs.items():
            notes += [f"wrote {file}" for file in (*output.previews, *output.files)]
            if not self._folder and (output.audio_seconds or output.images or output.videos):
                sound = f"{output.audio_seconds:.1f} s of audio"
                kind = "a video" if output.videos else "a picture" if output.images else sound
                notes.append(f"{name} made {kind}; --out DIR saves it")
            if output.finish_reason == "length":
                notes.append(f"{name} was cut short at a limit, so its output is not whole")
            notes += [f"{name} used the seed {d['seed']}" for d in output.data if _is_seed(d)]
            # Every answer of a language model ends with its prompt's length.
            if any(data.keys() - _USUAL and not _is_seed(data) for data in output.data):
                notes.append(f"{name} also sent data; --json shows it")
        return notes

    def as_json(self, request_id: str, summary: Summary) -> dict[str, Any]:
        outputs = {name: vars(output) for name, output in self._outputs.items()}
        return {
            "request_id": request_id,
            # JSON has no NaN or infinity, so those become text.
            "outputs": json.loads(json.dumps(outputs, default=_outline), parse_constant=str),
            "stages": {stage.stage: _fields(stage) for stage in summary.stages},
            "duration_seconds": summary.duration_seconds,
        }


def _is_seed(data: dict[str, Any]) -> bool:
    return list(data) == ["seed"] and type(data["seed"]) is int


def _outline(value: Any) -> dict[str, Any]:
    if isinstance(value, bytes):
        return {"bytes": len(value)}
    return {"dtype": str(value.dtype), "shape": value.shape}


def _fields(stage: StageSummary) -> dict[str, Any]:
    return {
        each.name: None
        if each.has_presence and not stage.HasField(each.name)
        else getattr(stage, each.name)
        for each in stage.DESCRIPTOR.fields
        if each.name != "stage"
    }


def timeline(summary: Summary) -> str:
    """A bar per stage: dots until its first chunk, then hashes until its end."""
    scale = _BAR_WIDTH / max(summary.duration_seconds, 1e-9)
    rows: list[tuple[object, ...]] = [("stage", "", "start", "first chunk", "end", "tokens")]
    for stage in summary.stages:
        if not stage.HasField("start_seconds"):
            continue
        start = stage.start_seconds
        end = start + stage.duration_seconds
        made = stage.HasField("first_chunk_seconds")
        first = start + stage.first_chunk_seconds if made else end
        a, b, c = (min(round(time * scale), _BAR_WIDTH) for time in (start, first, end))
        bar = (" " * a + "." * (b - a) + "#" * max(c - b, made))[-_BAR_WIDTH:]
        times = (f"{start:.2f} s", f"{first:.2f} s" if made else "-", f"{end:.2f} s")
        rows.append((stage.stage, f"|{bar:{_BAR_WIDTH}}|", *times, stage.output_tokens or "-"))
    return table(rows)
