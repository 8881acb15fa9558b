"""An emoji that decorates a sentence is silent. One that stands for a word is said."""

from __future__ import annotations

import re
import unicodedata

from stagemesh_services.models.piper.reading.rules import Found, apply, follows, precedes, rules

# Signs that Unicode files with the pictures.
_SIGNS = "°©№"
_HEART = "[❤♥\U0001f493-\U0001f49c\U0001f5a4\U0001f90d\U0001f90e\U0001f9e1]"
# Weather, food, animals, vehicles and flags, which espeak knows by name.
_THING = (
    "[☀☁☔⛄❄\U0001f324-\U0001f32b]"
    "|[☕\U0001f32d-\U0001f37f\U0001f400-\U0001f43f\U0001f680-\U0001f6b2\U0001f950-\U0001f9ae]"
    "|[\U0001f1e6-\U0001f1ff]{2}"
)
# Faces, hands and the rest decorate a sentence, unless it makes no sense without them.
_ANY, _NEEDS_ANY = "[\U0001f300-\U0001f64f\U0001f90c-\U0001f9ff❤⭐✅❌]", "(?-i:an?|the|or)"
_NEEDS_A_NOUN = "an?|the|my|your|some|and|or|of|with|for|from|to|by|in|is|likes?|loves?|wants?"
_YES, _NO = "[✅✓✔☑]", "[❌✗✘✖❎]"
_CELL_END = r"(?= *(?:[,.]|$))"


def _rating(found: Found) -> str:
    return f" {len(found[0].rstrip('☆'))} out of {len(found[0])} stars "


_RULES = rules(
    ("[\ufe0e\ufe0f\u20e3\U0001f3fb-\U0001f3ff]", ""),  # style, a key's cap and skin tone
    ("\U0001f51f", " 10 "),
    ("\u2795", " + "),
    ("\u2796", " \u2212 "),
    ("➗", " ÷ "),
    (r"(?<=\d) ?✖ ?(?=\d)", " \u00d7 "),
    (r"(?<=\w) ?[➡➔➜] ?(?=\w)", " → "),
    (r"(?<!\S)(?:[:;]-?[()DP]|\^_\^)(?![^\s.,!?])", " "),
)
_ENGLISH = rules(
    (rf"\b(I|[Ww]e|[Yy]ou|[Tt]hey) ?(?:{_HEART}+|<3\b) ?(?=\w)", r"\1 love "),
    (rf"\b(with) {_HEART}+", r"\1 love"),
    # As a table's cell, or the value after a colon.
    (rf"(?<=\w[,:] ){_YES}{_CELL_END}", "yes"),
    (rf"(?<=\w[,:] ){_NO}{_CELL_END}", "no"),
    (r"[★⭐]+☆+", _rating),
    (r"(?<=[A-G])♯", " sharp"),
    (r"(?<=[A-G])♭", " flat"),
    (r"(?<=\d) ?[★⭐](?![★⭐])", " stars"),
    (r"(?<=: )[★⭐]{2,5}", lambda found: f"{len(found[0])} stars"),
)


def read(text: str, in_english: bool) -> str:
    text = apply(_RULES, text)
    if not in_english:
        return _without_pictures(text)
    text = apply(_ENGLISH, text)
    parts, at = [], 0
    for found in re.finditer(f"({_THING})|{_ANY}", text):
        if _is_a_noun(found):
            parts += [_without_pictures(text[at : found.start()]), f" {found[0]} "]
            at = found.end()
    return "".join(parts) + _without_pictures(text[at:])


def _is_a_noun(found: Found) -> bool:
    """True in "I like 🍕 a lot", and not in "I like 🍕 pizza"."""
    goes_on = r"\s*(?:$|[.,;:!?]|(?:and|or|is|are|was|a|to|for|with|in|on|at|today|too)\b)"
    return follows(found, _NEEDS_A_NOUN if found[1] else _NEEDS_ANY) and precedes(found, goes_on)


def _without_pictures(text: str) -> str:
    text = "".join(" " if _is_picture(each) else each for each in text)
    return re.sub(r"(?<!\S)\u200d", "", text)


def _is_picture(letter: str) -> bool:
    # Emoji that are newer than Python's tables are unassigned.
    kinds = ("So", "Sk", "Cn")
    return letter in "•\u2139◻◼◽◾⤴⤵" or (
        unicodedata.category(letter) in kinds and letter not in _SIGNS + "^"
    )
