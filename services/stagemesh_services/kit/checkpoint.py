"""A model's config, tokenizer and weights, from a folder or the Hub."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors import SafetensorError, safe_open
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.utils.logging import set_tqdm_hook

from stagemesh.errors import invalid
from stagemesh.params import Param
from stagemesh.pipeline.hub import Snapshot
from stagemesh_services.engines.device import choose_dtype

_SMALL_FILE = re.compile(r"(additional_chat_templates/)?[^/]+\.(json|jinja|txt|model|tiktoken)")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "chat_template.jinja")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")
_GENERATION, _SINGLE = "generation_config.json", "model.safetensors"
_INDEX = f"{_SINGLE}.index.json"

# Its progress bars are for a terminal. In a log they would run into other records.
set_tqdm_hook(lambda bar, args, options: bar(*args, **{"disable": None} | options))


class Checkpoint:
    """A model's files, in a folder or at one commit on the Hub. Its code is never run.

    A stage spreads `Checkpoint.args` into its own. `auto_dtype` is what `dtype: auto` means for a
    part that cannot take the device's fastest.
    """

    args: ClassVar[dict[str, Param]] = {
        "revision": Param(str, None, "A branch, tag or commit of a model on the Hub."),
        "dtype": Param(
            str, "auto", "The weights' type.", choices=("auto", "float32", "bfloat16", "float16")
        ),
        "load_format": Param(
            str, "auto", "`dummy` draws random weights.", choices=("auto", "safetensors", "dummy")
        ),
    }

    def __init__(
        self,
        model: str | None,
        device: str = "cpu",
        args: Mapping[str, Any] = {},
        *,
        model_type: str | None = None,
        auto_dtype: str | None = None,
    ) -> None:
        if not model:
            raise invalid("this stage needs a `model`: a checkpoint's folder or Hub id")
        self.name, self.device = model, device
        dtype = args.get("dtype", "auto")
        self.dtype = choose_dtype((auto_dtype or dtype) if dtype == "auto" else dtype, device)
        self._dummy = args.get("load_format") == "dummy"
        self.folder = Path(model).expanduser()
        self._hub: Snapshot | None = None
        self._within = ""  # The way from the repository's top to `folder`.
        if not self.folder.is_dir():
            if model.startswith(("/", ".", "~")) or model.count("/") > 1:
                raise invalid(f"there is no folder {model}")
            self._hub = Snapshot(model, args.get("revision"))
            self.folder = self._hub.folder
            # A cache that has neither weights nor this file has never served the model.
            self._need("config.json" if any(self.folder.glob("*.safetensors")) else _GENERATION)
        self.commit = self._hub.commit if self._hub else None
        if model_type and (found := self._model_type()) != model_type:
            raise invalid(f"{model} has the model type '{found}', not '{model_type}'")

    def part(self, name: str) -> Checkpoint:
        """The checkpoint in a folder of this one, at the same commit."""
        part = copy.copy(self)
        for cached in ("config", "tokenizer", "processor", "generation_config"):
            vars(part).pop(cached, None)
        part.name, part.folder = f"{self.name}/{name}", self.folder / name
        part._within += f"{name}/"
        return part

    @cached_property
    def config(self) -> Any:
        # transformers' own error here advises trusting the checkpoint's code.
        if (kind := self._model_type()) not in CONFIG_MAPPING:
            raise invalid(
                f"transformers does not know the model type '{kind}' of {self.name}, "
                "and code in a checkpoint is never run"
            )
        return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def tokenizer(self) -> Any:
        self._need(*_TOKENIZER_FILES)
        # Mistral's own class, which comes with vLLM, reads no chat template.
        options: dict[str, Any] = {"trust_remote_code": False, "mistral_format": False}
        if (kind := self._type_if_any()) and kind not in CONFIG_MAPPING:
            options["config"] = PreTrainedConfig()  # or it warns that this is not of that type
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, **options)
        except ValueError as error:
            raise invalid(f"cannot load the tokenizer of {self.name}: {error}") from error
        # Without its files, a tokenizer may load all the same, with an empty vocabulary.
        if not tokenizer.encode("a", add_special_tokens=False):
            raise invalid(f"{self.name} has no tokenizer files")
        # A model of several parts may keep its template where only a processor looks.
        if not tokenizer.chat_template and self._has_parts():
            self._need("chat_template.json")
        if not tokenizer.chat_template and (self.folder / "chat_template.json").is_file():
            tokenizer.chat_template = self.json("chat_template.json")["chat_template"]
        return tokenizer

    @cached_property
    def processor(self) -> Any:
        self._need(*_TOKENIZER_FILES, *_PROCESSOR_FILES)
        return AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def generation_config(self) -> Any:
        if self._need(_GENERATION):
            return GenerationConfig.from_pretrained(self.folder)
        return GenerationConfig.from_model_config(self.json("config.json"))

    def json(self, name: str) -> dict[str, Any]:
        if not self._need(name):
            raise invalid(f"{self.name} has no {name}")
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise invalid(f"cannot read {path}: {error}") from error
        if not isinstance(content, dict):
            raise invalid(f"{path} must hold a JSON object")
        return content

    def with_weights(self) -> Path:
        """`folder`, with the weights fetched unless they are to be drawn at random."""
        if not self._dummy:
            self._weights()
            # Whoever loads a whole model reads it too. No cache says that a part has none.
            if not self._within:
                self._need(_GENERATION)
        return self.folder

    def load(self, model_class: Any = AutoModelForCausalLM, **options: Any) -> Any:
        """The model: on the CPU, unless dummy. `options` go to `from_pretrained`."""
        config = options.get("config") or self.config
        if self._dummy:
            return random_model(config, self.dtype, self.device, model_class)
        if getattr(config, "transformers_weights", None):  # It may name a pickle.
            cause = f"{self.name} names other weights, in `transformers_weights`"
            raise invalid(f"{cause}; only .safetensors files of the usual names are loaded")
        model, report = model_class.from_pretrained(
            self.with_weights(),
            dtype=self.dtype,
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
            **options,
        )
        if missing := sorted(report["missing_keys"]):
            # transformers would fill them with random numbers.
            raise invalid(f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}")
        return model

    def tensors(self, *prefixes: str, dtype: torch.dtype | None = None) -> dict[str, torch.Tensor]:
        """The weights whose names start with one of `prefixes`, or all, on the device."""
        found = {}
        for path in self._weights():
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 - it is not iterable
                        if name.startswith(prefixes or ""):
                            found[name] = file.get_tensor(name).to(self.device, dtype or self.dtype)
            except (OSError, SafetensorError) as error:
                raise invalid(f"cannot read {path}: {error}") from error
        return found

    def _model_type(self) -> str:
        if not (kind := self.json("config.json").get("model_type")):
            raise invalid(f"{self.name} has no config.json with a model_type")
        return kind

    def _has_parts(self) -> bool:
        kind = self._type_if_any()
        return kind in CONFIG_MAPPING and bool(CONFIG_MAPPING[kind].sub_configs)

    def _type_if_any(self) -> str | None:
        return self.json("config.json").get("model_type") if self._need("config.json") else None

    def _need(self, *names: str) -> bool:
        """Fetches those of `names` that there are, and says whether that is all of them.

        `from_pretrained` caches only what it reads. Such a cache serves without the Hub until it
        lacks a file that is needed, and is then filled up like one of ours.
        """
        if hub := self._hub:
            hub.fetch(self._within + name for name in names)
            if hub.listing.is_file():
                hub.fetch(self._within + n for n in self._names() if _SMALL_FILE.fullmatch(n))
        return all((self.folder / name).is_file() for name in names)

    def _names(self) -> list[str]:
        """Of its files, whether they have been fetched or not."""
        if not self._hub:
            return [path.name for path in self.folder.iterdir()]
        within = self._within
        return [name.removeprefix(within) for name in self._hub.names if name.startswith(within)]

    def _weights(self) -> list[Path]:
        """Fetches the files that transformers would read, and none of the copies beside them."""
        if self._need(_SINGLE):
            names = [_SINGLE]
        elif self._need(_INDEX):
            names = sorted(set(self.json(_INDEX)["weight_map"].values()))
        else:
            names = sorted(
                name for name in self._names() if re.fullmatch(r"[^/]+\.safetensors", name)
            )
        if not names:
            raise invalid(f"{self.name} has no .safetensors file; pickled weights are never loaded")
        if not self._need(*names):
            raise invalid(f"{self.name} lacks some of the files that its {_INDEX} names")
        return [self.folder / name for name in names]


@torch.no_grad()
def random_model(
    config: Any, dtype: torch.dtype, device: str, model_class: Any = AutoModelForCausalLM
) -> Any:
    """Weights drawn on the device, the same each time, that keep activations of a usual size."""
    build = getattr(model_class, "_from_config", None) or model_class.from_config
    with torch.device(device):
        model = build(config, dtype=dtype)
    generator = torch.Generator(device).manual_seed(0)
    # Every matrix, since transformers leaves some of them, such as experts, empty.
    for module in model.to(device).modules():
        for weight in module.parameters(recurse=False):
            if weight.dim() > 1:
                reads = weight[0].numel() if hasattr(module, "kernel_size") else weight.shape[-1]
                weight.normal_(std=0.7 * reads**-0.5, generator=generator)
    return model.eval()
