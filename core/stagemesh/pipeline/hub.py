"""One commit of a repository on the Hugging Face Hub, asked for only what its cache lacks."""

from __future__ import annotations

import json
import os
import re
import sys
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

import huggingface_hub as hub  # Its HTTP client is imported when first used: not from a warm cache.
from grpc import StatusCode
from huggingface_hub import constants

from stagemesh.errors import MeshError, invalid

_TIMEOUT_SECONDS = 10
_GLANCE_SECONDS = 2


class _AbsentError(MeshError):
    """The Hub answered, and the commit has no such file."""


class Snapshot:
    """A commit's folder in the cache that the Hub's client keeps, with all of `required` in it.

    A branch stays at the commit where the cache has it, once that one has `required`, or else
    any weights. If the Hub gives no other, any cached commit that has `required` serves.
    """

    def __init__(self, repo: str, revision: str | None, required: Sequence[str] = ()) -> None:
        self._repo, branch = repo, revision or "main"
        self._cache = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))
        self._failure: MeshError | None = None
        ref = self._cache / "refs" / branch
        self.commit = ref.read_text("utf-8") if ref.is_file() else branch
        is_cached = re.fullmatch("[0-9a-f]{40}", self.commit) and not self._lacking(required)
        if is_cached and (
            required or self.commit == branch or any(self.folder.rglob("*.safetensors"))
        ):
            return
        try:
            self._ask(branch, _TIMEOUT_SECONDS)
        except MeshError as error:
            self._failure, others = error, self._cache.glob("snapshots/*")
            whole = [each for each in others if all((each / name).is_file() for name in required)]
            if required and whole and not revision:
                self.commit = max(whole, key=os.path.getmtime).name
            elif not is_cached:
                raise
            return
        if absent := [name for name in required if name not in self.names]:
            cause = f"{repo} has no {absent[0]} at the revision {branch}"
            raise _AbsentError(StatusCode.INVALID_ARGUMENT, cause)
        self.fetch(required)
        if branch != self.commit:
            _write(ref, self.commit)

    @property
    def folder(self) -> Path:
        return self._cache / "snapshots" / self.commit

    @property
    def listing(self) -> Path:
        """Written before we fetch any of the commit, to tell a whole cache from half of one."""
        return self._cache / "stagemesh" / f"{self.commit}.json"

    @cached_property
    def names(self) -> list[str]:
        """Every file of the commit, whether it has been fetched or not."""
        for path in (self.listing, self._cache / "trees" / f"{self.commit}.json"):
            if path.is_file():  # The second is left by newer versions of `hf download`.
                return list(json.loads(path.read_bytes())["files"])
        # Older versions leave no record at all, and nor does transformers behind some mirrors.
        if self._absent("").exists() or not self._looks_whole():
            return self._ask(self.commit, _TIMEOUT_SECONDS)
        with suppress(MeshError):
            return self._ask(self.commit, _GLANCE_SECONDS)
        return [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*")]

    def fetch(self, names: Iterable[str]) -> None:
        """Fetches those of `names` that the commit has."""
        wanted = [n for n in self._lacking(names) if not self._absent(n).exists()]
        if wanted := [name for name in wanted if name in self.names]:
            # A download would retry for minutes before it said that the Hub is down.
            self._ask(self.commit, _TIMEOUT_SECONDS)
            # The Hub's progress bars show only on a terminal, and a log should not fall silent.
            print(f"downloading {self._repo}: {len(wanted)} file(s)", file=sys.stderr, flush=True)
            download = partial(hub.hf_hub_download, self._repo, revision=self.commit)
            with self._explained(), ThreadPoolExecutor(8) as pool:
                list(pool.map(download, wanted))

    def _looks_whole(self) -> bool:
        if not self._lacking(["model_index.json"]):  # diffusers has a folder for each part.
            return any(self.folder.glob("*/*.safetensors"))
        usual = not self._lacking(["generation_config.json", "tokenizer_config.json"])
        return any(self.folder.glob("*.safetensors")) and (usual or constants.HF_HUB_OFFLINE)

    def _lacking(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).is_file()]

    def _absent(self, name: str) -> Path:
        """Where `from_pretrained` notes a file that it looked for in vain."""
        return self._cache / ".no_exist" / self.commit / name

    def _ask(self, revision: str, timeout: float) -> list[str]:
        if self._failure:  # Asking again would only wait as long again.
            raise self._failure
        with self._explained():
            info = hub.model_info(self._repo, revision=revision, timeout=timeout)
            self.commit, names = str(info.sha), [file.rfilename for file in info.siblings or ()]
            _write(self.listing, json.dumps({"files": names}))
        return names

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The Hub's client lets its HTTP library's errors through.
            vague = isinstance(error, hub.errors.LocalEntryNotFoundError)
            cause = (error.__cause__ or error) if vague else error
            raise invalid(
                f"{self._repo} is not cached, or only in part, and the Hub did not give it: "
                f"{type(cause).__name__}: {' '.join(str(cause).split())}"
            ) from error


def first_file(repo: str, names: Sequence[str]) -> Path:
    """The first of them that is cached, or else the first that the repository has."""
    cached = [name for name in names if isinstance(hub.try_to_load_from_cache(repo, name), str)]
    errors = []
    for name in cached or names:
        try:
            return Snapshot(repo, None, [name]).folder / name
        except _AbsentError as error:
            errors.append(error)
    raise errors[0]


def _write(path: Path, text: str) -> None:
    """Whole or not at all, since stages that start together read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_name(uuid.uuid4().hex)).write_text(text, "utf-8")
    draft.replace(path)
