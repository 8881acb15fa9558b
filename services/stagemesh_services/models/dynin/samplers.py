"""The three masked-diffusion samplers, one step at a time.

A sampler says which `rows` it needs run, and `advance` takes their logits. It asks only about
slots that the step can fill, and only for the ids that it can choose.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from grpc import StatusCode
from numpy.typing import NDArray

from stagemesh import MeshError
from stagemesh_services.models.dynin.backbone import Ids, Row
from stagemesh_services.models.dynin.plan import Plan, mask_schedule
from stagemesh_services.models.dynin.prompts import EOA, Vocabulary

# The authors' unconditional row takes this many tokens from the blank prompt and the rest from the
# live one. It is their default resolution in pixels plus one, whatever the image's size.
BLANK_TOKENS = {"t2i": 513, "i2i": 337}
# Bounds the memory of a long block: one row of text logits is a megabyte in float64.
ROWS_AT_ONCE = 256
_CERTAIN = float(np.log(np.finfo(np.float32).max))


class Sampler(ABC):
    classes: tuple[range, ...] | None = None

    def __init__(self, plan: Plan, vocabulary: Vocabulary, device: torch.device) -> None:
        self.plan = plan
        self.finish_reason = ""
        # What goes with the output that `advance` last returned.
        self.data: dict[str, Any] = {}
        self._vocabulary = vocabulary
        self._ids = np.array(plan.prompt.ids, np.int64)
        self._slots = self._ids[plan.prompt.slots.start : plan.prompt.slots.stop]  # a view
        self._open = np.ones(len(self._slots), bool)
        self._generator = torch.Generator(device).manual_seed(plan.seed)
        self._random = np.random.default_rng(plan.seed)

    @abstractmethod
    def rows(self) -> list[Row]:
        """The live sequence, then the unconditional one if it has to be run."""

    @abstractmethod
    def advance(self, logits: Sequence[torch.Tensor]) -> list[int]:
        """Takes a step, and returns the output that has become final, without any offset."""

    def _row(self, ids: Ids, slots: Ids, padding: range | None = None) -> Row:
        padding = self.plan.prompt.padding if padding is None else padding
        # Positions are kept, since padding may lie in the middle.
        positions = np.r_[: padding.start, padding.stop : len(ids)]
        wanted = slots + self.plan.prompt.slots.start - len(padding)
        return Row(ids[positions], positions, wanted, self.classes)

    def _guided(self, logits: Sequence[torch.Tensor]) -> torch.Tensor:
        if not self.plan.guidance:
            return logits[0]
        return torch.lerp(logits[1].float(), logits[0].float(), 1 + self.plan.guidance)

    def _draw(
        self, logits: torch.Tensor, temperature: float, dtype: torch.dtype = torch.float32
    ) -> tuple[Ids, NDArray[np.float64]]:
        """A class for each row, and its log-probability before tempering."""
        picks = []
        for part in logits.split(ROWS_AT_ONCE if self.classes is None else len(logits)):
            ranked = part = part.to(dtype)
            if temperature:  # Gumbel-max
                noise = torch.empty_like(part).uniform_(generator=self._generator)
                ranked = part.sub(noise.log_().neg_().log_(), alpha=temperature)
            choice = ranked.argmax(1, keepdim=True)
            score = part.gather(1, choice) - part.logsumexp(1, keepdim=True)
            picks.append(torch.cat((choice.double(), score.double()), 1))
        choices, scores = torch.cat(picks).cpu().numpy().T
        if not np.isfinite(scores).all():
            raise MeshError(StatusCode.INTERNAL, "the model's logits are not finite")
        return choices.astype(np.int64), scores


class _BlockSampler(Sampler):
    """Fills blocks from left to right, the surest slots of each first."""

    def __init__(self, plan: Plan, vocabulary: Vocabulary, device: torch.device) -> None:
        super().__init__(plan, vocabulary, device)
        starts = range(0, len(self._slots), plan.block_length)
        steps = max(1, plan.steps // len(starts))
        # Each step's block end and quota. A step with nothing to commit is not run.
        self._steps: deque[tuple[int, int]] = deque()
        for start in starts:
            size = min(plan.block_length, len(self._slots) - start)
            for step in range(min(steps, size)):
                self._steps.append((start + size, size // steps + (step < size % steps)))
        self._sent = 0

    def _candidates(self) -> Ids:
        return np.flatnonzero(self._open[: self._steps[0][0]])

    def _commit(self, ids: Ids, scores: NDArray[np.float64], ends: Collection[int]) -> list[int]:
        slots = self._candidates()
        block_end, quota = self._steps.popleft()
        best = np.argsort(-scores, kind="stable")[:quota]
        self._slots[slots[best]] = ids[best]
        self._open[slots[best]] = False
        settled = int(self._open.argmax()) if self._steps else len(self._slots)
        new: list[int] = self._slots[self._sent : settled].tolist()
        for index, token in enumerate(new):
            if token in ends:  # Commits are final, so no later step could change the output.
                self.finish_reason = "stop"
                return new[:index]
        if settled < block_end:
            return []
        self._sent = settled
        self.finish_reason = "" if self._steps else "length"
        return new


class TextSampler(_BlockSampler):
    def __init__(self, plan: Plan, vocabulary: Vocabulary, device: torch.device) -> None:
        super().__init__(plan, vocabulary, device)
        # By slot, from the last step that it was open in, which is the one that filled it.
        self._logprobs: dict[int, dict[str, Any]] = {}

    def rows(self) -> list[Row]:
        slots = self._candidates()
        rows = [self._row(self._ids, slots)]
        if self.plan.guidance:
            unprompted = self._ids.copy()
            unprompted[: self.plan.prompt.slots.start] = self._vocabulary.mask
            rows.append(self._row(unprompted, slots))
        return rows

    def advance(self, logits: Sequence[torch.Tensor]) -> list[int]:
        guided, rules, ends = self._guided(logits), self.plan.rules, self._vocabulary.text_ends
        if rules:
            filled = self._slots[~self._open].tolist()
            guided = rules.adjusted(guided, [token for token in filled if token not in ends])
        ids, scores = self._draw(guided, self.plan.temperature, torch.float64)
        if rules and (entries := rules.logprobs(ids.tolist())):
            self._logprobs.update(zip(self._candidates().tolist(), entries, strict=True))
        if self.plan.remasking == "random":
            scores = self._random.random(len(ids))
        start = self._sent
        final = enumerate(self._commit(ids, scores, ends), start)
        said = {slot: token for slot, token in final if token in self._vocabulary.text}
        self.data = {"logprobs": [self._logprobs[slot] for slot in said]} if self._logprobs else {}
        return list(said.values())


class SpeechSampler(_BlockSampler):
    def __init__(self, plan: Plan, vocabulary: Vocabulary, device: torch.device) -> None:
        super().__init__(plan, vocabulary, device)
        self._ends = EOA, vocabulary.eos
        self.classes = (vocabulary.speech, *(range(end, end + 1) for end in self._ends))
        self._class_ids = np.r_[vocabulary.speech.start : vocabulary.speech.stop, self._ends]
        # The unconditional row masks all speech, so it is the first step's live row for ever.
        self._unconditional: torch.Tensor | None = None

    def rows(self) -> list[Row]:
        if self.plan.guidance and self._unconditional is None:
            return [self._row(self._ids, np.arange(len(self._slots)))]
        return [self._row(self._ids, self._candidates())]

    def advance(self, logits: Sequence[torch.Tensor]) -> list[int]:
        if self.plan.guidance:
            slots = torch.from_numpy(self._candidates()).to(logits[0].device, non_blocking=True)
            if self._unconditional is None:
                self._unconditional, logits = logits[0], [logits[0][slots]]
            logits = [logits[0], self._unconditional[slots]]
        # Temperature 0 is not greedy here: it leaves the logits as they are.
        temperature = max(self.plan.temperature or 1, 1e-5)
        choices, scores = self._draw(self._guided(logits).float() / temperature, 1)
        final = self._commit(self._class_ids[choices], scores, self._ends)
        return [token - self._vocabulary.speech.start for token in final]


class ImageSampler(Sampler):
    """Draws every open slot at each step, then masks the least sure again."""

    def __init__(self, plan: Plan, vocabulary: Vocabulary, device: torch.device) -> None:
        super().__init__(plan, vocabulary, device)
        self.classes = (vocabulary.image,)
        self._step = 0
        self._temperature = plan.temperature
        self._schedule = mask_schedule(plan.schedule)

    def rows(self) -> list[Row]:
        slots = np.flatnonzero(self._open)
        rows = [self._row(self._ids, slots)]
        if self.plan.guidance and (blank := self.plan.blank):
            mixed, count = self._ids.copy(), BLANK_TOKENS[self.plan.task]
            mixed[:count] = blank.ids[:count]
            rows.append(self._row(mixed, slots, blank.padding))
        return rows

    def advance(self, logits: Sequence[torch.Tensor]) -> list[int]:
        codes, scores = self._draw(self._guided(logits), 1)
        self._slots[self._open] = codes + self._vocabulary.image.start
        self._step += 1
        if self._step < self.plan.steps and self._mask_again(scores):
            return []
        self.finish_reason = "stop"
        return (self._slots - self._vocabulary.image.start).tolist()

    def _mask_again(self, scores: NDArray[np.float64]) -> bool:
        """False if a tie for the lowest place left nothing masked."""
        done = self._step / self.plan.steps
        count = int(len(self._slots) * self._schedule(torch.tensor(done)))
        count = max(1, min(count, len(scores) - 1))
        self._temperature *= 1 - done  # It compounds, and never touches the logits.
        confidence = np.full(len(self._slots), _CERTAIN)
        confidence[self._open] = scores
        confidence += self._temperature * self._random.gumbel(size=len(confidence))
        self._open = confidence < np.sort(confidence)[count]
        self._slots[self._open] = self._vocabulary.mask
        return bool(self._open.any())


def make_sampler(plan: Plan, vocabulary: Vocabulary, device: torch.device) -> Sampler:
    if plan.makes == "image":
        return ImageSampler(plan, vocabulary, device)
    return (TextSampler if plan.makes == "text" else SpeechSampler)(plan, vocabulary, device)
