"""The abbreviations that espeak spells out, or takes for the end of a sentence."""

from __future__ import annotations

import re

from stagemesh_services.models.piper.reading.rules import (
    INNER_STOP,
    Found,
    any_of,
    apply,
    follows,
    pairs,
    precedes,
    rules,
)

_TITLES = pairs(
    "Mr=Mister; Mrs=Missus; Ms=Miz; Prof=Professor; Mt=Mount; Ft=Fort; Capt=Captain; "
    "Lt=Lieutenant; Sgt=Sergeant"
)
# Without their full stop these are words or names.
_DOTTED_TITLES = pairs(
    "Gen=General; Gov=Governor; Sen=Senator; Rep=Representative; Rev=Reverend; Col=Colonel; "
    "Pres=President; Hon=Honorable; Fr=Father"
)
_BEFORE_A_NUMBER = pairs(
    "no=number; nos=numbers; p=page; pp=pages; pg=page; vol=volume; ch=chapter; fig=figure; "
    "sec=section; eq=equation; art=article; ext=extension; apt=apartment; ste=suite; "
    "est=established; c ca=circa; tel=telephone; ver=version"
)
_ANYWHERE = pairs(
    "Jr=Junior; Sr=Senior; Ave=Avenue; Blvd=Boulevard; Rd=Road; Ln=Lane; Hwy=Highway; "
    "Inc=Incorporated; Ltd=Limited; Corp=Corporation; Bros=Brothers; Dept dept=department; "
    "approx Approx=approximately; govt Govt=government; misc Misc=miscellaneous; "
    "avg Avg=average; appt=appointment; incl=including; excl=excluding; etc=et cetera; "
    "Ph.D=PhD; lbs=pounds; tbsp=tablespoon; tsp=teaspoon; hrs=hours; mins=minutes"
)
_PHRASES = pairs(
    "e.g=for example; i.e=that is; vs=versus; cf=compare; a.k.a=also known as; w/o=without; "
    "b/c=because; c/o=care of; n/a=not applicable; and/or=and or"
)
# What may come after a street's name, and is no saint's or doctor's.
_NO_NAME = "(?:The|Then|There|This|That|It|He|She|We|They|You|I|A|And|But|Turn|Go|Take|[NS][EW])"


def _saint_or_doctor(found: Found) -> str:
    """A street's name comes before the abbreviation, and a person's after it."""
    title, place = {"St": ("Saint", "Street"), "Dr": ("Doctor", "Drive")}[found[1]]
    before = found.string[: found.start()]
    has_name_after = precedes(found, rf" ?(?!{_NO_NAME}\b)[A-Z]")
    is_address = found[1] == "St" and re.search(
        r"(?:\d [A-Z][a-z]+|\d[a-z]{2}|Main|Wall) $", before
    )
    if is_address or (not has_name_after and re.search(r"[A-Z]\w* $", before)):
        goes_on = precedes(found, r"\s*[,;:)?!]|\s+[a-z\d(]")
        return place + ("" if goes_on else found[2])
    return title + " " * precedes(found, r"\w")


def _before_a_number(found: Found) -> str:
    word = found[1].lower()
    is_an_answer = word == "no" and follows(found, r"said|says?|answer is|or")
    is_a_word = found[1] in ("art", "fig") and follows(found, "an?|the|of")
    return found[0] if is_an_answer or is_a_word else f"{_BEFORE_A_NUMBER[word]} "


_RULES = rules(
    (r"\b(St|Dr)\b(\.?)", _saint_or_doctor),
    (rf"\b({any_of(_TITLES)})\b\.? ?(?=[A-Z]|and |& )", lambda found: _TITLES[found[1]] + " "),
    (rf"\b({any_of(_DOTTED_TITLES)})\.(?= [A-Z])", lambda found: _DOTTED_TITLES[found[1]]),
    (
        rf"(?<![\w.'\u2019])(?![A-Z]\.)((?ai:{any_of(_BEFORE_A_NUMBER)}))\. ?(?=\d)",
        _before_a_number,
    ),
    (rf"(?<![\w.])({any_of(_ANYWHERE)})\b(?!\.\w){INNER_STOP}", lambda found: _ANYWHERE[found[1]]),
    (
        rf"(?<![\w./])(?!VS Code|CF)((?ai:{any_of(_PHRASES)}))(?![\w/])(?:\.(?=.*\w))?",
        lambda found: _PHRASES[found[1].lower()],
    ),
    (r"(?<=[a-z] )v\.(?= [A-Z])", "versus"),
    (r"\b[wW]/(?= )", "with"),
    (r"(?<=& )Co\b" + INNER_STOP, "Company"),
    (r"\bet al\b" + INNER_STOP, "et al"),
    # espeak takes a lone A for the article.
    (
        r"\b((?ai:plan|type|vitamin|grade|option|class|section|group|point|series|exhibit)) A\b",
        r"\1 eigh",
    ),
    (r"\b[aA](?= ?[+=<>≤≥≠\u00d7÷] ?\w| squared| cubed)", "eigh"),
)


def read(text: str) -> str:
    return apply(_RULES, text)
