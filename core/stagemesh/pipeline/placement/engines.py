"""The one rule by which a stage gets its engine. Placement, `check` and the worker all ask it."""

from __future__ import annotations

from importlib.util import find_spec
from typing import NamedTuple

from stagemesh.pipeline import builtins
from stagemesh.pipeline.spec import Stage


class Offer(NamedTuple):
    """What a stage's code says of its engine."""

    # False where the model runs on vLLM never, or only when it is told to.
    takes_vllm: bool = True
    # A hook of its plugin that vLLM cannot call.
    torch_hook: str = ""


class Choice(NamedTuple):
    engine: str
    why: str

    def __str__(self) -> str:
        return f"engine {self.engine}, since {self.why}"


def choose(asked: str, offer: Offer, has_gpu: bool, is_installed: bool) -> Choice:
    """`is_installed` is said of vLLM."""
    if asked != "auto":
        return Choice(asked, "the pipeline names it")
    if not offer.takes_vllm:
        return Choice("torch", "that is this model's own engine")
    if not has_gpu:
        return Choice("torch", "the stage has no GPU")
    if not is_installed:
        return Choice("torch", "vLLM is not installed")
    if offer.torch_hook:
        return Choice("torch", f"vLLM cannot call the plugin's {offer.torch_hook}")
    return Choice("vllm", "the stage has a GPU and vLLM is installed")


def has_vllm() -> bool:
    return find_spec("vllm") is not None


def asked_of(stage: Stage) -> str:
    return str(stage.args.get("engine", "auto")) if stage.engine == "auto" else stage.engine


def presumed_offer(stage: Stage) -> Offer | None:
    """Without importing the stage. None if it has no engine, as far as the file shows."""
    if stage.uses in builtins.builtin("stages"):
        usual = builtins.builtin("engines").get(stage.uses)
        return Offer(usual == "vllm") if usual else None
    return Offer() if stage.model or stage.plugin or asked_of(stage) != "auto" else None
