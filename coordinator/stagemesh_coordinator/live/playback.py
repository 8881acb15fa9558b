"""What the caller has heard so far, if it plays each piece of sound as soon as it can."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from stagemesh_coordinator.live.items import Item

# Of a voice that does not say which text each sound speaks. Spaces are not counted.
_LETTERS_A_SECOND = 12
# A word, or one character of a script that has no spaces.
_WORD = re.compile(r"[^\s\u2e80-\u9fff\uff00-\uffef]+|\S")


@dataclass
class Timeline:
    """The map from time to text of one spoken message."""

    # All that was written, of which the item may keep less.
    text: str = ""
    is_whole: bool = False
    seconds: float = 0.0
    # The caller has stopped playing it.
    is_cut: bool = False
    # When each unbroken stretch starts to play, and how long it is.
    stretches: list[list[float]] = field(default_factory=list)
    # The letters and the seconds of each text that came with sound.
    spans: list[list[float]] = field(default_factory=list)

    @property
    def ends_at(self) -> float:
        return sum(self.stretches[-1]) if self.stretches else -math.inf

    def played(self, now: float) -> float:
        return sum(min(max(now - start, 0), length) for start, length in self.stretches)

    def text_at(self, seconds: float) -> str:
        """The whole words that have been spoken by then."""
        if self.is_whole and seconds >= self.seconds > 0:
            return self.text
        letters, end = self._letters_at(seconds), 0
        for word in _WORD.finditer(self.text):
            if (letters := letters - len(word[0])) < -1e-6:
                break
            end = word.end()
        return self.text[:end]

    def _letters_at(self, seconds: float) -> float:
        if not any(letters for letters, _ in self.spans):
            if self.is_whole and self.seconds:
                return _letters(self.text) * seconds / self.seconds
            return min(seconds, self.seconds) * _LETTERS_A_SECOND
        spoken = 0.0
        for letters, length in self.spans:
            if seconds <= 0 or not length:
                break
            spoken += letters * min(seconds / length, 1)
            seconds -= length
        return spoken


class Playback:
    def __init__(self) -> None:
        self.timelines: WeakKeyDictionary[Item, Timeline] = WeakKeyDictionary()
        # When all the sound that was sent will have been played.
        self.until = -math.inf

    def add(self, timeline: Timeline, text: str, seconds: float, now: float) -> None:
        """`text` is what this sound, and any that follows without a text, speaks."""
        spans, stretches = timeline.spans, timeline.stretches
        if not spans or (text.strip() and spans[-1][1]):
            spans.append([0, 0.0])
        spans[-1][0] += _letters(text)
        spans[-1][1] += seconds
        if not seconds:
            return
        timeline.seconds += seconds
        if not stretches or now > self.until:
            stretches.append([max(now, self.until), 0.0])
        stretches[-1][1] += seconds
        self.until = timeline.ends_at

    def unheard(self, now: float) -> list[tuple[Item, float]]:
        """The messages that have not been heard to their end, each with the seconds that have."""
        return [
            (item, timeline.played(now))
            for item, timeline in self.timelines.items()
            if not (timeline.is_cut or (timeline.is_whole and now >= timeline.ends_at))
        ]

    def cut(self, item: Item, seconds: float, now: float) -> str:
        """The text that was heard of a message which stopped playing after that long."""
        timeline = self.timelines[item]
        if not timeline.is_cut:
            timeline.is_cut = True
            others = (each.ends_at for each in self.timelines.values() if not each.is_cut)
            self.until = max([min(self.until, now), *others])
        return timeline.text_at(seconds + 0.001)  # A caller rounds down to whole milliseconds.

    def forget(self, item: Item, now: float) -> None:
        if item in self.timelines:
            self.cut(item, 0, now)
            del self.timelines[item]


def _letters(text: str) -> int:
    return sum(map(len, text.split()))
