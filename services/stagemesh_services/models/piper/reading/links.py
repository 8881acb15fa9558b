"""Web and e-mail addresses, and paths."""

from __future__ import annotations

import re

from stagemesh_services.models.piper.reading.rules import Found, apply, pairs, rules

_MARKS = pairs(
    ".=dot; /=slash; \\=backslash; @=at; -=dash; _=underscore; :=colon; ?=question mark; &=and; "
    "#=hash; +=plus; %=percent; ~=tilde; ==equals"
)
# espeak takes these for words.
_LETTERS = pairs("a=eigh; io=I O; www=W W W; us=U S; de=D E; ca=C eigh; eu=E U")
_HOST = r"(?:[\w-]+\.)+(?:com|org|net|edu|gov|io|ai|dev|app|co|uk|us|de|ca|eu|info)(?![\w-])"
# The punctuation at an address's end is the sentence's.
_REST = r"[^\s<>\"]*[^\s<>\".,;:!?)\]']"


def _address(found: Found) -> str:
    address = re.sub(r"^(?:https?://|mailto:)|/$", "", found[0], flags=re.IGNORECASE)
    words: list[str] = []
    for part in re.findall(r"[^\W\d_]+|\d+|\S", address):
        if part.isdecimal() and len(part) > 2:
            part = " ".join(part)
        elif words[-1:] in ([], ["dot"]):
            part = _LETTERS.get(part.lower(), part)
        words.append(_MARKS.get(part, part))
    return " " + " ".join(words) + " "


_RULES = rules(
    (r"(?<![\w.+-])(?:mailto:)?[\w.+-]+@[\w-]+(?:\.[\w-]+)+", _address),
    (rf"\b(?ai:https?://|ftp://|www\.){_REST}", _address),
    (rf"(?<![\w.-])(?:{_HOST}|localhost(?=:\d))(?:[/:?]{_REST}|/)?", _address),
    (rf"(?<![^\s(])(?:(?:~|\.\.?)?/(?=[a-zA-Z.][\w.-]*/)|[~.]/|[A-Z]:\\){_REST}", _address),
)


def read(text: str) -> str:
    return apply(_RULES, text)
