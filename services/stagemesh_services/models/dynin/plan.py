"""A request's parameters, its task, and the plan that a sampler carries out."""

from __future__ import annotations

import math
import re
import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from stagemesh import Param, invalid
from stagemesh_services.models.dynin.image_codec import STRIDE
from stagemesh_services.models.dynin.prompts import Messages, Prompt, Vocabulary


@dataclass(frozen=True)
class Task:
    takes: str  # besides text
    makes: str
    # Defaults for the parameters of the same names.
    max_tokens: int = 0
    block_length: int = 0
    steps: int = 0
    temperature: float = 0.0
    guidance: float = 0.0
    resolution: int = 0


TASKS = {
    "t2t": Task("text alone", "text", max_tokens=1024, block_length=16),
    "i2t": Task("one image", "text", max_tokens=128, block_length=2, resolution=480),
    "v2t": Task("several images", "text", max_tokens=128, block_length=2, resolution=224),
    "s2t": Task("speech units", "text", max_tokens=128, block_length=2),
    "t2i": Task("text alone", "image", steps=20, temperature=1, guidance=3.5, resolution=512),
    "i2i": Task("one image", "image", steps=64, temperature=1, guidance=3.5, resolution=336),
    "t2s": Task("text alone", "audio", 512, 128, temperature=1, guidance=2.5),
}

PARAMS = {
    "task": Param(str, None, "Default: by the inputs and outputs.", choices=tuple(TASKS)),
    "max_tokens": Param(int, None, "Slots for text or speech.", minimum=1, maximum=2**20),
    "block_length": Param(int, None, "Slots that are finished together.", minimum=1),
    "steps": Param(int, None, "Forward passes in all.", minimum=1, maximum=4096),
    "temperature": Param(float, None, "Default: the task's.", minimum=0, maximum=100),
    "guidance": Param(float, None, "Classifier-free guidance; 0 is off.", minimum=0, maximum=100),
    "remasking": Param(
        str, "low_confidence", "Which text slots wait.", choices=("low_confidence", "random")
    ),
    "schedule": Param(str, "cosine", "For images: cosine, linear, sigmoid, or powX as in pow2."),
    "resolution": Param(int, None, "The side of images in and out.", minimum=32, maximum=1024),
    "frames": Param(int, 5, "The most frames taken from a video.", minimum=1),
    "seed": Param(int, None, "Makes sampling repeatable, and the voice too."),
}

# The parts of a voice style's name, each with its default first.
VOICE = {
    "gender": ("female", "male"),
    "emotion": ("neutral", "angry", "disgusted", "fearful", "happy", "sad", "surprised"),
    "speed": ("normal", "fast", "slow"),
    "pitch": ("normal", "high", "low"),
}


def defaults(declared: dict[str, Param]) -> dict[str, Any]:
    return {name: param.default for name, param in declared.items()}


@dataclass(frozen=True)
class Plan:
    task: str
    prompt: Prompt
    steps: int
    block_length: int
    temperature: float
    guidance: float
    remasking: str
    schedule: str
    seed: int
    text: str  # of the last message
    blank: Prompt | None = None  # an image's prompt without its text, for guidance
    rules: Any = None  # what `TextRules` gives for one answer in text

    @property
    def makes(self) -> str:
        return TASKS[self.task].makes

    def for_answer(self, rules: Any) -> Plan:
        plan = replace(self, rules=rules, seed=(self.seed + rules.index) % 2**63)
        if not rules.is_ordered:
            return plan
        # A grammar knows only what may come next, so the slots are filled one by one, in order.
        return replace(plan, block_length=1, steps=len(self.prompt.slots))

    def data(self, finish_reason: str) -> dict[str, Any]:
        """What goes with its codes. Nobody knows how much of its text cut-off speech says."""
        spoken = {"text": self.text} if (self.makes, finish_reason) == ("audio", "stop") else {}
        return {"modality": self.makes, "seed": self.seed, **spoken}


def made_by(named: str | None, outputs: Collection[str]) -> str:
    """What every turn of a request makes: "text", "image" or "audio"."""
    if named:
        return TASKS[named].makes
    media = [kind for kind in ("image", "audio") if kind in outputs]
    if len(media) == 2 and "text" not in outputs:
        raise invalid(
            "a request makes an image or audio; ask for one, or set parameter 'task'", "task"
        )
    # Asking for every output, which is the default, says nothing about the task.
    return media[0] if len(media) == 1 else "text"


def choose_task(named: str | None, images: int, speech: bool, makes: str) -> str:
    if images and speech:
        raise invalid("no task takes both images and speech units", "image")
    given = ("text alone", "one image", "several images")[min(images, 2)]
    given = "speech units" if speech else given
    if named:
        if TASKS[named].takes != given and (named, images) != ("v2t", 1):
            raise invalid(f"task {named} takes {TASKS[named].takes}, but got {given}", "task")
        return named
    for name, task in TASKS.items():
        if (task.takes, task.makes) == (given, makes):
            return name
    raise invalid(f"no task makes {makes} from {given}", "messages")


def resolution(task: str, params: dict[str, Any]) -> int:
    side = params["resolution"] or TASKS[task].resolution
    if side % STRIDE:
        raise invalid(
            f"parameter 'resolution' must be a multiple of {STRIDE}, got {side}", "resolution"
        )
    return side


def mask_schedule(name: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """The share of an image that stays masked. In float32, to round to slots as the authors do."""
    if name == "cosine":
        return lambda done: torch.cos(done * math.pi * 0.5)
    if name == "sigmoid":
        low, high = torch.tensor([-3.0, 3.0]).sigmoid()
        return lambda done: (high - torch.sigmoid(6 * done - 3)) / (high - low)
    if name == "linear":
        return lambda done: 1 - done
    if re.fullmatch(r"pow\d{1,2}(\.\d+)?", name):
        return lambda done: 1 - done ** float(name[3:])
    names = "cosine, linear, sigmoid or powX"
    raise invalid(f"parameter 'schedule' must be {names}; got {name!r:.80}", "schedule")


def make_plan(
    vocabulary: Vocabulary,
    task: str,
    params: dict[str, Any],
    messages: Messages,
    codes: Sequence[int] = (),
) -> Plan:
    """`codes` are those of the input's images, or its speech units."""
    usual, text, blank = TASKS[task], messages[-1]["content"], None
    context = vocabulary.context
    if usual.makes == "image":
        mask_schedule(params["schedule"])
        slots = block = (resolution(task, params) // STRIDE) ** 2
        source = codes if task == "i2i" else None
        prompt, blank = (vocabulary.drawing(each, slots, source) for each in (text, ""))
        steps = params["steps"] or usual.steps
    elif usual.makes == "audio":
        slots = params["max_tokens"] or usual.max_tokens
        block = min(params["block_length"] or usual.block_length, slots)
        prompt, steps = vocabulary.speaking(text, slots), params["steps"] or slots
    else:
        question = vocabulary.question(task, messages, codes)
        slots, block, steps = _text_sizes(usual, params, context - len(question))
        prompt = vocabulary.answer(question, slots)
    if len(prompt.ids) > context:
        raise invalid(
            f"the prompt takes {len(prompt.ids) - slots} tokens and the answer {slots}, "
            f"but the context holds {context}",
            "max_tokens" if params["max_tokens"] and usual.makes != "image" else "messages",
        )
    temperature, guidance = (
        getattr(usual, name) if params[name] is None else params[name]
        for name in ("temperature", "guidance")
    )
    seed = secrets.randbits(63) if params["seed"] is None else params["seed"] % 2**63
    order = params["remasking"], params["schedule"]
    return Plan(task, prompt, steps, block, temperature, guidance, *order, seed, text, blank)


def _text_sizes(usual: Task, params: dict[str, Any], room: int) -> tuple[int, int, int]:
    """Slots, block length and steps. What the caller left out is fitted to the rest."""
    block = params["block_length"] or usual.block_length
    slots = params["max_tokens"] or max(min(usual.max_tokens, room) // block, 1) * block
    if not params["block_length"]:
        block = math.gcd(slots, block)
    if slots % block:
        raise invalid(
            f"max_tokens ({slots}) must be a multiple of block_length ({block})", "max_tokens"
        )
    steps = params["steps"] or slots
    if steps % (slots // block):
        raise invalid(
            f"steps ({steps}) must be a multiple of the number of blocks, which is "
            f"max_tokens / block_length = {slots} / {block}",
            "steps",
        )
    return slots, block, steps
