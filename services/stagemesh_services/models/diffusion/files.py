"""A diffusers checkpoint's files: model_index.json, and a folder for each part that it names."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from stagemesh import invalid
from stagemesh_services.kit import Snapshot

INDEX = "model_index.json"
_SMALL_FILE = re.compile(r"[^/]+\.(json|jinja|txt|model)")
_STEMS = ("diffusion_pytorch_model", "model")
# Some repositories have their weights only under such a name.
_VARIANTS = (None, "bf16", "fp16")


class Files:
    """In a folder, or at one commit on the Hub, from which a part is fetched when it is read."""

    def __init__(self, model: str | None, revision: str | None) -> None:
        if not model:
            raise invalid("this stage needs a `model`: a diffusers checkpoint's folder or Hub id")
        self.name, self.folder = model, Path(model).expanduser()
        self._hub = None
        if not self.folder.is_dir():
            if model.startswith(("/", ".", "~")) or model.count("/") > 1:
                raise invalid(f"there is no folder {model}")
            self._hub = Snapshot(model, revision, [INDEX])
            self.folder = self._hub.folder
        self.index = self.json(INDEX)
        # The library and the class of each. A part that is switched off has two nulls.
        self.parts: dict[str, list[str]] = {
            name: entry
            for name, entry in self.index.items()
            if name.isidentifier() and name[0] != "_" and _names_a_class(entry)
        }

    def json(self, name: str) -> dict[str, Any]:
        if not self._has(name):
            raise invalid(f"{self.name} has no {name}")
        try:
            return dict(json.loads((self.folder / name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise invalid(f"cannot read {name} of {self.name} as an object: {error}") from error

    def part(self, name: str) -> Path:
        """Its folder, with all but the weights."""
        if self._hub:
            inside = (each.partition("/") for each in self._hub.names)
            small = [file for top, _, file in inside if top == name and _SMALL_FILE.fullmatch(file)]
            self._hub.fetch(f"{name}/{file}" for file in small if ".index." not in file)
        if not (self.folder / name).is_dir():
            raise invalid(f"{self.name} has no folder {name}, which its {INDEX} names")
        return self.folder / name

    def fetch_weights(self, part: str) -> str | None:
        """Gets one copy of them, and gives its variant."""
        if "transformers_weights" in self.json(f"{part}/config.json"):  # It may name a pickle.
            cause = f"{self.name} names other weights for its {part}, in `transformers_weights`"
            raise invalid(f"{cause}; only .safetensors files of the usual names are loaded")
        for variant in _VARIANTS:
            mark = f".{variant}" if variant else ""
            for stem in _STEMS:
                if self._has(index := f"{part}/{stem}.safetensors.index{mark}.json"):
                    self._fetch_shards(part, index)
                    return variant
                if self._has(f"{part}/{stem}{mark}.safetensors"):
                    return variant
        cause = f"{self.name} has no .safetensors file for its {part}"
        raise invalid(f"{cause}; pickled weights are never loaded")

    def _fetch_shards(self, part: str, index: str) -> None:
        shards = set(self.json(index).get("weight_map", {}).values())
        # The libraries choose their reader by a shard's suffix.
        if not shards or not all(re.fullmatch(r"[^/]+\.safetensors", each) for each in shards):
            raise invalid(f"{index} of {self.name} must name .safetensors files beside it")
        if not self._has(*(f"{part}/{each}" for each in shards)):
            raise invalid(f"{self.name} lacks some of the files that its {index} names")

    def _has(self, *names: str) -> bool:
        if self._hub:
            self._hub.fetch(names)
        return all((self.folder / name).is_file() for name in names)


def _names_a_class(entry: Any) -> bool:
    return isinstance(entry, list) and list(map(type, entry)) == [str, str]
