"""Registered voices as files: NAME.wav, and its words in NAME.txt.

Nothing is cached, so a change by hand or by another coordinator counts from the next request on.
Writers take turns. They put a transcript in before its recording and take it out after, so that a
reader needs no lock, and the folder may be read-only.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TypeVar

from grpc import StatusCode

from stagemesh.errors import MeshError
from stagemesh.limits import MAX_PARAM_FILES_BYTES
from stagemesh_coordinator.mesh.voice_store import (
    MAX_TEXT_BYTES,
    Voice,
    check_room,
    key_of,
    one_line,
    taken,
)

Result = TypeVar("Result")

_RECORDINGS = (".wav", ".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aac", ".webm", ".audio")
_LOCK_SECONDS = 10


@dataclass
class _Files:
    """Those of one name. A voice has one recording, and one transcript or none."""

    recordings: list[Path] = field(default_factory=list)
    texts: list[Path] = field(default_factory=list)


class FolderVoices:
    is_durable = True

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Of their own, so that a slow disk holds up nothing else, and a writer no reader.
        self._readers = ThreadPoolExecutor(4, "voices")
        self._writer = ThreadPoolExecutor(1, "voices")

    async def names(self) -> list[str]:
        listed = await _on(self._readers, "read", self._list)
        return [each.recordings[0].stem for _, each in sorted(listed.items()) if each.recordings]

    async def get(self, name: str) -> Voice | None:
        return await _on(self._readers, "read", lambda: self._get(key_of(name)))

    async def add(self, voice: Voice) -> None:
        await _on(self._writer, "written", lambda: self._add(voice))

    async def remove(self, name: str) -> bool:
        return await _on(self._writer, "written", lambda: self._remove(key_of(name)))

    def _list(self) -> defaultdict[str, _Files]:
        """A client's name is only ever looked up in this, so it cannot lead out of the folder."""
        listed: defaultdict[str, _Files] = defaultdict(_Files)
        for name in self._file_names():
            stem, suffix = os.path.splitext(name)
            if suffix.lower() in _RECORDINGS:
                listed[key_of(stem)].recordings.append(self._folder / name)
            elif suffix.lower() == ".txt":
                listed[key_of(stem)].texts.append(self._folder / name)
        return listed

    def _file_names(self) -> list[str]:
        with os.scandir(self._folder) as entries:
            names = [each.name for each in entries if each.is_file()]
        # No client could spell a name that is not UTF-8, and no answer could hold it.
        return sorted(name for name in names if name.isprintable() and not name.startswith("."))

    def _get(self, key: str) -> Voice | None:
        if not (recordings := self._list()[key].recordings):
            return None
        path = _only(recordings)
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            # Listed again: what is there while this very recording is there belongs to it.
            texts = self._list()[key].texts
            text = _read_text(_only(texts)) if texts else ""
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                if not (recording := _read(file, path, MAX_PARAM_FILES_BYTES)):
                    raise _unusable(f"{path.name} is empty")
                return Voice(path.stem, recording, text)
        return None  # It was deleted meanwhile.

    def _add(self, voice: Voice) -> None:
        # The file is kept as it came, and only a stage can tell what else it is.
        suffix = ".wav" if voice.recording.startswith(b"RIFF") else ".audio"
        with self._turn_to_write():
            if key_of(voice.name) in (listed := self._list()):
                raise taken(voice.name)
            voices = [each.recordings + each.texts for each in listed.values() if each.recordings]
            check_room([sum(path.stat().st_size for path in each) for each in voices], voice)
            try:
                if voice.text:
                    self._write(f"{voice.name}.txt", f"{voice.text}\n".encode())
                self._write(voice.name + suffix, voice.recording)
            except OSError:
                for name in (voice.name + suffix, f"{voice.name}.txt", ".writing"):
                    (self._folder / name).unlink(missing_ok=True)
                raise

    def _remove(self, key: str) -> bool:
        with self._turn_to_write():
            files = self._list()[key]
            for path in files.recordings + files.texts:
                path.unlink(missing_ok=True)
                self._sync()
            return bool(files.recordings or files.texts)

    def _write(self, name: str, data: bytes) -> None:
        with (partial := self._folder / ".writing").open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._folder / name)
        self._sync()

    def _sync(self) -> None:
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def _turn_to_write(self) -> Iterator[None]:
        with (self._folder / ".lock").open("ab") as lock:
            deadline = time.monotonic() + _LOCK_SECONDS
            while not _try_lock(lock):
                if time.monotonic() > deadline:
                    why = f"another process has kept the folder of voices for {_LOCK_SECONDS} s"
                    raise MeshError(StatusCode.UNAVAILABLE, why)
                time.sleep(0.01)
            yield


async def _on(threads: ThreadPoolExecutor, done: str, work: Callable[[], Result]) -> Result:
    try:
        return await asyncio.wrap_future(threads.submit(work))
    except OSError as error:
        message = f"the folder of voices (--voices) cannot be {done}: {error.strerror}"
        raise MeshError(StatusCode.INTERNAL, message, param="voice") from None


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _only(paths: list[Path]) -> Path:
    if len(paths) > 1:
        raise _unusable(f"{paths[0].name} and {paths[1].name} have the same name; remove one")
    return paths[0]


def _read(file: BinaryIO, path: Path, most: int) -> bytes:
    if os.fstat(file.fileno()).st_size > most:
        raise _unusable(f"{path.name} is over the limit of {most} bytes")
    return file.read()


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        # Room for the line's end that `_add` gives it.
        data = _read(file, path, MAX_TEXT_BYTES + 1)
    try:
        return one_line(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise _unusable(f"{path.name} is not UTF-8; save it as that") from None


def _unusable(why: str) -> MeshError:
    return MeshError(
        StatusCode.FAILED_PRECONDITION, f"in the folder of voices, {why}", param="voice"
    )
