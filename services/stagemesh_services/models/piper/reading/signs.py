"""Signs. espeak has names for most in each language, but is silent on some and misreads others."""

from __future__ import annotations

import re

from stagemesh_services.models.piper.reading.rules import Found, apply, follows, pairs, rules

_WORDS = pairs(
    "≥=greater than or equal to; ≤=less than or equal to; ≠=not equal to; >=greater than; "
    "<=less than; ≈=approximately; ±=plus or minus; \u00d7=times; ÷=divided by; \u2212=minus; "
    "+=plus; ==equals; &=and; %=percent; ‰=per mille; √=the square root of; ∑=the sum of; "
    "\u2217=star; ∈=in; ≡=is equivalent to; ∴=therefore; @=at; №=number; §=section; "
    "¶=paragraph; ©=copyright; ∉=not in; ⊂ ⊆=is a subset of; ⊃ ⊇=is a superset of; \u222a=union; "
    "∩=intersection; ∅=the empty set; ∀=for all; ∃=there exists; ∧=and; \u2228=or; ¬=not; "
    "≪=much less than; ≫=much greater than; ≮=not less than; ≯=not greater than"
)
# For < and >, which espeak leaves out in every language.
_LESS_AND_MORE = pairs(
    "de=kleiner als,größer als; fr=inférieur à,supérieur à; es=menor que,mayor que; "
    "it=minore di,maggiore di; pt=menor que,maior que; nl=kleiner dan,groter dan; "
    "ca=menor que,major que; sv=mindre än,större än; da=mindre end,større end; "
    "no nb=mindre enn,større enn; fi=pienempi kuin,suurempi kuin; pl=mniejsze niż,większe niż; "
    "cs=menší než,větší než; ro=mai mic decât,mai mare decât; ru=меньше,больше; uk=менше,більше; "
    "zh=小于,大于"
)
_MUCH = {"<<": " ≪ ", ">>": " ≫ "}
_MENU = (
    r"go to|open|click|select|choose|tap|navigate|under|menu|settings|preferences|file|edit|view|"
    r"tools|home"
)
_ARROW = "[\u2190-\u21ff\u27f5-\u27ff]"


def _menu_step(found: Found) -> str:
    """A pause in "Settings > General", and a comparison in "Alice > Bob"."""
    return "," if follows(found, rf"(?:{_MENU})\b.*") else found[0]


_UNIFY = rules(
    # A dash that is typeset for a minus.
    (r"(?<![^\s(=])\u2013(?=[$€£]?\.?\d)", "-"),
    (r"(?<=\d)-(?=-\d)", " to "),
    (r"(?<=\w) ?-= ?(?=\w)", " \u2212 = "),
    (r"<[-=]+>", "↔"),
    (r"-+>|=+>", "→"),
    (r"<-+(?= )", "←"),
    (r">=|⩾|≧", "≥"),
    (r"<=|=<(?= )|⩽|≦", "≤"),
    (r"!==?|=/=|(?<= )<>(?= )", "≠"),
    (r"={2,}", "="),
    (r"\+/?-(?= ?\d)|\+/-", "±"),
    (r"~=", "≈"),
    # Brackets, as in <name> and List<int>.
    (r"</?([^\W\d][\w.-]*(?:,? [\w-]+)?)>(?!\d)", r" \1 "),
    (r"(?:(?<=\d)|(?<=\b\w)) ?(<<|>>) ?(?=\d|\w\b)", lambda found: _MUCH[found[1]]),
    (r"<{2,}|>{2,}", " "),
    (r"(?:(?<=you )|(?<=[.!] )|^ ?)<3(?=[.!]*\s*$)", ""),  # a heart
)
_ENGLISH = rules(
    (r"\b([A-G])#(?!\w{2})", r"\1 sharp "),
    (r"# ?(?=\d+\b)", " number "),
    (r"(?<!\w)#(?=[a-fA-F\d]{6}\b)(\w+)", lambda found: "hash " + " ".join(found[1].upper())),
    (r"(?<!\w)#(?=include|define)", "hash "),
    (r"(?<!\w)#(?=[^\W\d])", "hashtag "),
    (r"(?<=the )#(?= of)", "number"),
    (r"(?<= )#(?= (?:key|sign|symbol)|[.,])|(?<=[Pp]ress )#", "hash"),
    (r"~ ?(?=[-\d]|minus)", " about "),
    (r"(?<=\d )%(?= \d+ ?=)|(?<=\b[a-z] )%(?= \w)", "modulo"),
    ("\u2223([^\u2223]+)\u2223", r" the absolute value of \1 "),
    (r"&&", " and "),
    (r"\|\|", " or "),
    (r"(?<=\d)!(?= ?=)", " factorial"),
    (r"(?<=[\w)]) ?\^ ?(?=[\w(])", " to the power of "),
    (r"\b(ABO?|[ABO])-(?![\w-])(?! (?:and|or|to) )", r"\1 minus"),
    (r"(?<=\b[a-z]) - (?=\d|[a-z]\b(?! [a-z]{2}))|(?<=\d[a-z]) - (?=\d)", " minus "),
    (r"(?<=squared|. cubed) +- |(?<=[\d)]) - (?=\(|[a-z]\b(?! [a-z]{2}))", " minus "),
    (r"(?<=[\d)]) - (?=-\d)|(?<=\)) - (?=\d+ ?=)", " minus "),
    (r"(?<![\w)-])-(?=\d)|(?<=[=(] )-(?=[a-z]\b)", " minus "),
    (r"\d+(?:/\d+){2,}", lambda found: found[0].replace("/", " ")),
    (r"(?<=[\d)]) / (?=[\d(])|(?<=\d)/(?=[\d(])", " divided by "),
    (r"(?<=\d) ?[·⋅] ?(?=\d)", " times "),
    (r"(?<=[\w)]) *[→⇒⟶↔] *(?=[\w(])", " to "),
    (r"↑(?= ?\d)", " up "),
    (r"↓(?= ?\d)", " down "),
    (r"(?<=[a-z]) >(?= [A-Z][a-z])", _menu_step),
    (r"§§", " sections "),
    (r"(?<=[A-Za-z])&(?=[A-Z]\b)", "\0"),
    (f"[{re.escape(''.join(_WORDS))}]", lambda found: f" {_WORDS[found[0]]} "),
    ("\0", "&"),  # espeak knows Q&A and AT&T.
    (_ARROW, " "),
)
_ABROAD = rules(
    (r"([$€£¥]) ?(\d+(?:[.,]\d+)*)(?![\w.,]*[^\W\d])", r"\2 \1"),
    (r"~ ?(?=\d)", "≈ "),
    (_ARROW, ", "),
)


def unify(text: str) -> str:
    """From a keyboard's spellings to the signs themselves."""
    return apply(_UNIFY, text)


def read(text: str) -> str:
    return apply(_ENGLISH, text)


def read_abroad(text: str, language: str) -> str:
    if language in _LESS_AND_MORE:
        less, more = _LESS_AND_MORE[language].split(",")
        text = text.replace("<", f" {less} ").replace(">", f" {more} ")
    return apply(_ABROAD, text)
