"""Dates and times of day. Their years are left to `numbers`."""

from __future__ import annotations

import re
from functools import partial

from stagemesh_services.models.piper.reading.rules import (
    DASH,
    END,
    INNER_STOP,
    START,
    Found,
    any_of,
    apply,
    follows,
    ordinal,
    pairs,
    precedes,
    rules,
)

MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_MONTHS = {name[:length]: name for name in MONTHS for length in (3, None)} | {"Sept": "September"}
_DAYS = pairs(
    "Mon=Monday; Tue Tues=Tuesday; Wed=Wednesday; Thu Thur Thurs=Thursday; Fri=Friday; "
    "Sat=Saturday; Sun=Sunday"
)
_MONTH, _WEEKDAY = any_of(_MONTHS), any_of([*_DAYS, *_DAYS.values()])
_DAY = r"(3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th)?"
_HALF = r"(?ai:([ap])(?:m\b|\.m\b))"
_ZONE = r"(?:[A-Z]{1,3}T|UTC|Eastern|Central|Pacific)\b"
_RATIO = r" (?:ratio|scale|odds|dilution)"
_CLOCK = r"\d\d?(?::\d\d)?(?: ?(?ai:[ap]\.?m\b\.?))?"


def _date(month: int, day: int, year: str = "") -> str | None:
    if not (1 <= month <= 12 and 1 <= day <= 31):
        return None
    year = re.sub("^0", "oh ", year)
    return f"{MONTHS[month - 1]} {ordinal(day)}" + (f", {year}" if year else "")


def _numeric(found: Found, month_first: bool) -> str:
    first, second, year = int(found["first"]), int(found["second"]), found["year"] or ""
    if not year and (
        not follows(found, "on|due|until|since|dated") or precedes(found, r" (?:of|cup|inch)")
    ):
        return found[0]
    if not month_first or found["mark"] == ".":
        first, second = second, first
    return _date(first, second, year) or _date(second, first, year) or found[0]


def _month_day(found: Found) -> str:
    month, first, last = found.groups()
    if follows(found, "in") and precedes(found, r" [a-z]"):  # In March 5 people came.
        return found[0]
    days = " to ".join(ordinal(int(day)) for day in (first, last) if day)
    return f"{_MONTHS[month]} {days}"


def _day_month(found: Found) -> str:
    first, last, month = found.groups()
    if month == "May" and precedes(found, r" (?:I|be|have|not)\b"):
        return found[0]
    days = " to the ".join(ordinal(int(day)) for day in (first, last) if day)
    return f"{'' if follows(found, 'the') else 'the '}{days} of {_MONTHS[month]}"


def _time(found: Found) -> str:
    hour, minute, second, half = found.groups()
    if not half and (
        follows(found, r"(?:ratio|scale|odds)(?: of| is)?") or precedes(found, _RATIO)
    ):
        return found[0]
    words = [str(int(hour))]
    if minute and minute != "00":
        words.append(re.sub("^0", "oh ", minute))
    elif not half:
        words.append("o'clock" if 0 < int(hour) <= 12 else "hundred")
    if second and second != "00":
        words.append(f"and {int(second)} second{'s' * (second != '01')}")
    return " ".join([*words, f"{half.upper()}M"] if half else words)


def _weekdays(found: Found) -> str:
    return " to ".join(_DAYS.get(day, day) for day in found.groups() if day)


_NUMERIC = re.compile(
    rf"{START}(?<!\d-)(?P<first>\d\d?)(?P<mark>/|[.-](?=\d\d?[.-]\d{{4}}))(?P<second>\d\d?)"
    rf"(?:(?P=mark)(?P<year>[12]\d{{3}}|\d\d))?{END}(?!-\d)"
)
_RULES = rules(
    (r"(?<=\d{4}-\d\d-\d\d)T(\d\d:\d\d(?::\d\d)?)Z\b", r" at \1 UTC"),
    (r"(?<=\d{4}-\d\d-\d\d)T(?=\d\d:)", " at "),
    (
        rf"{START}([12]\d{{3}})([-/])(\d\d?)\2(\d\d?){END}(?!-\d)",
        lambda found: _date(int(found[3]), int(found[4]), found[1]) or found[0],
    ),
    (rf"{START}(\d\d?)-({_MONTH})-(\d{{4}})", r"\1 \2 \3"),
    (rf"\b({_WEEKDAY})\.? ?{DASH} ?({_WEEKDAY})\b{INNER_STOP}", _weekdays),
    (rf"\b({_WEEKDAY})\b\.?(?=,? (?:{_MONTH}\b|\d\d?(?:[:/]\d| {_MONTH}| ?[ap]m)))", _weekdays),
    (rf"\b(Mon|Tues?|Thu|Thurs?|Fri)\b{INNER_STOP}(?! [A-Z])", _weekdays),
    (rf"(?<=\d) ?{DASH} ?(?={_MONTH}\.? \d)", " to "),
    (
        rf"\b({_MONTH})\.? ?{DASH} ?({_MONTH})\b",
        lambda found: f"{_MONTHS[found[1]]} to {_MONTHS[found[2]]}",
    ),
    (rf"\b({_MONTH})\.? {_DAY}(?: ?{DASH} ?{_DAY})?{END}(?!%| ?[ap]m\b)", _month_day),
    (
        rf"{START}{_DAY}(?:{DASH}{_DAY})? (?:of )?({_MONTH})\b(?! \d\d?[a-z]){INNER_STOP}",
        _day_month,
    ),
    (rf"\b({_MONTH})\.?(?= \d{{4}}\b)", lambda found: _MONTHS[found[1]]),
    (rf"\b(Feb|Apr|Aug|Sept?|Oct|Nov|Dec)\b{INNER_STOP}", lambda found: _MONTHS[found[1]]),
    (rf"{START}({_CLOCK}) ?{DASH} ?(?=\d\d?(?::\d\d| ?(?ai:[ap]\.?m\b)))", r"\1 to "),
    (rf"(?<=\d)( ?(?ai:[ap]\.m))\.(?=\s*[,;:)?!]|\s+(?:[a-z\d(]|{_ZONE}|{_WEEKDAY}\b))", r"\1"),
    (rf"{START}(1[0-2]|0?\d)(?:[:.]([0-5]\d)(?::([0-5]\d))?)? ?{_HALF}", _time),
    (rf"{START}(2[0-4]|[01]?\d):([0-5]\d)(?::([0-5]\d))?(){END}(?: o'clock)?", _time),
)


def read(text: str, month_first: bool) -> str:
    """`month_first` decides 3/4/2025. Only one order can be meant by 25/12/2025."""
    return apply(_RULES, _NUMERIC.sub(partial(_numeric, month_first=month_first), text))
