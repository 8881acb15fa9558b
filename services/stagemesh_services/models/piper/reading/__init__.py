"""Rewrites a sentence as a person would read it aloud.

espeak, inside Piper, already reads cardinals, ordinals, decimals and acronyms, so those stay as
digits: 1905 becomes "19 oh 5". A piece has a few hundred characters at most, which bounds every
rule's time. `media/sentences.py` must not cut inside what a rule here reads as one.
"""

from __future__ import annotations

import re
import unicodedata

from stagemesh_services.models.piper.reading import (
    abbreviations,
    dates,
    emoji,
    links,
    markup,
    money,
    numbers,
    signs,
    units,
)
from stagemesh_services.models.piper.reading.rules import apply, rules

_TIDY = rules(
    # What is left would be read by name, and [[this]] as phonemes.
    (r"(?<!\b[A-G])#(?!\d)|[*_`~|\\^<>\[\]{}]", " "),
    (r"(?:\.{3,}|…)(?=\s*\w)|(?<=[^\W\d])(?: +--? +|--)(?=\w)", ", "),
    (r"\s+", " "),
    (r" (?=[,.!?](?: |$)|\))|(?<=\() ", ""),
    (r"^[ ,]+|(?<=[,.:;!?]),+", ""),
)
_MARKUP = str.maketrans("", "", "<>|~")


def speakable(text: str, locale: str = "en_US", starts_line: bool = True) -> str:
    """What a voice of that locale says for `text`; "" if there is nothing to say.

    Only at the start of a line does "- " begin a list's item, or "> " a quotation.
    """
    language, _, region = locale.lower().replace("-", "_").partition("_")
    text = markup.strip(text, starts_line)
    text = emoji.read(text, in_english=language == "en")
    text = signs.unify(text)
    if language == "en":
        text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)  # those of other scripts
        # Each takes what it knows before a later, wider rule can.
        text = links.read(text)
        text = dates.read(text, month_first=region == "us")
        for step in (numbers.read_codes, money.read, units.read, numbers.read):
            text = step(text)
        text = signs.read(abbreviations.read(text))
    else:
        text = signs.read_abroad(text, language)
    text = apply(_TIDY, text).strip()
    return text if any(map(str.isalnum, text)) else ""


def lone_signs(text: str) -> str:
    """What to say of a text with no words: its emoji and signs, which espeak knows by name."""
    kept = (each for each in text if unicodedata.category(each) in ("So", "Sm", "Sc"))
    return re.sub(r"(.)\1+", r"\1", "".join(kept).translate(_MARKUP))
