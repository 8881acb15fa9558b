"""Units of measure. A symbol is a unit only after a number."""

from __future__ import annotations

import re

from stagemesh_services.models.piper.reading.rules import (
    DASH,
    INNER_STOP,
    NUMBER,
    Found,
    any_of,
    apply,
    describes,
    follows,
    pairs,
    precedes,
    quantity,
    rules,
)

# A plural's "s" goes where the bar is, or else at the end.
_UNITS = pairs(
    "km kms=kilometer; m=meter; cm=centimeter; mm=millimeter; µm μm=micrometer; nm=nanometer; "
    "mi=mile; yd yds=yard; ft=foot; in=inch; ha=hectare; "
    "kg kgs Kg=kilogram; g=gram; mg=milligram; µg μg mcg=microgram; lb lbs=pound; oz=ounce; "
    "L l=liter; mL ml=milliliter; dL dl=deciliter; cl=centiliter; gal=gallon; qt=quart; "
    "tsp=teaspoon; tbsp Tbsp=tablespoon; "
    "ns=nanosecond; µs μs=microsecond; ms=millisecond; s sec secs=second; min mins=minute; "
    "h hr hrs=hour; wk wks=week; mo mos=month; yr yrs=year; "
    "mph MPH=mile| per hour; kph kmh=kilometer| per hour; mpg=mile| per gallon; "
    "rpm RPM=revolution| per minute; bpm BPM=beat| per minute; fps FPS=frame| per second; "
    "ppm=part| per million; psi=pound| per square inch; mmHg=millimeter| of mercury; "
    "kB KB kb=kilobyte; MB mb=megabyte; GB gb=gigabyte; TB tb=terabyte; PB=petabyte; "
    "KiB=kibibyte; MiB=mebibyte; GiB=gibibyte; TiB=tebibyte; Mb=megabit; Gb=gigabit; px=pixel; "
    "kbps Kbps=kilobit| per second; Mbps=megabit| per second; Gbps=gigabit| per second; "
    "Hz=hertz; kHz=kilohertz; MHz=megahertz; GHz=gigahertz; dB=decibel; MP=megapixel; "
    "W=watt; mW=milliwatt; kW=kilowatt; MW=megawatt; GW=gigawatt; hp=horsepower; "
    "Wh=watt hour; kWh=kilowatt hour; MWh=megawatt hour; mAh=milliamp hour; "
    "V=volt; mV=millivolt; kV=kilovolt; mA=milliamp; Ω=ohm; kΩ=kiloohm; "
    "J=joule; kJ=kilojoule; cal=calorie; kcal=kilocalorie; Nm=newton meter; "
    "Pa=pascal; hPa=hectopascal; kPa=kilopascal; MPa=megapascal; mol=mole; mmol=millimole; "
    "°C=degree| Celsius; °F=degree| Fahrenheit; °K=degree| Kelvin; °=degree; pts=point"
)
_COMPASS = pairs("N=north; S=south; E=east; W=west")
_SCALES = pairs("k K=thousand; m M=million; B bn=billion")
_PERIODS = "second minute hour day night week month year person user seat unit item serving share"
# What is numbered with a letter, as in "seat 12J".
_LABELS = r"seat|row|room|gate|apt\.?|apartment|flat|unit|fig\.?|figure|step|section|iphone"
_UNIT, _PER = any_of(_UNITS), any_of([*_UNITS, *_PERIODS.split()])
_POWERS = {"²": "square", "2": "square", "³": "cubic", "3": "cubic"}
_AMOUNT = rf"(?:\d+/\d+|{NUMBER}[¼-¾⅐-⅞]?|[¼-¾⅐-⅞])"
_BEGIN = r"(?:(?<![\w.])|(?<=\dx))(?<!\d[,:/])"


def _name(symbol: str, plural: bool) -> str:
    head, _, tail = _UNITS.get(symbol, symbol).partition("|")
    if plural and not head.endswith(("hertz", "power")):
        head = {"foot": "feet", "inch": "inches"}.get(head, head + "s")
    return head + tail


def _is_something_else(found: Found) -> bool:
    amount, gap, symbol = found["amount"], found["gap"], found["unit"]
    if (
        len(symbol) == 1
        and symbol != "°"
        and (follows(found, _LABELS) or precedes(found, " network"))
    ):
        return True
    if symbol == "in":
        return bool(gap) and not (
            found["stop"]
            or found["power"]
            or precedes(found, r" (?:[x\u00d7] |(?:tall|wide|thick)\b)")
        )
    if symbol == "s" and not gap:  # the 1990s, her 30s, two 7s
        is_round = re.fullmatch(r"\d{3}0|[1-9]0", amount)
        return bool(is_round and not follows(found, r"in|for|after|every|takes?|took|wait|within"))
    # "5 W. Main Street", "2 V-neck shirts"
    return (
        len(symbol) == 1 and symbol.isupper() and precedes(found, r"-[a-z]|\.? [A-Z][a-z]+ [A-Z]")
    )


def _measure(found: Found) -> str:
    if _is_something_else(found):
        return found[0]
    amount = found["amount"]
    is_one = (amount == "1" and not found["low"]) or (
        re.fullmatch(r"\d+/\d+|[¼-¾⅐-⅞]", amount) and not follows(found, r"\d+")
    )
    plural = not (is_one or found["gap"] == "-" or describes(found))
    words = [f"{quantity(found['low'])} to"] if found["low"] else []
    words.append(quantity(amount))
    if found["kind"]:
        words.append({"sq": "square", "cu": "cubic", "fl": "fluid"}[found["kind"]])
    if found["power"]:
        words.append(_POWERS[found["power"][-1]])
    return " ".join([*words, _name(found["unit"], plural)])


def _scaled(found: Found) -> str:
    number, letter = found.groups()
    counts = precedes(found, r"\+? (?:people|users|views|followers|subscribers|downloads|copies)")
    if letter != "m":  # That is mostly meters.
        counts |= precedes(found, r"\+? (?:stars|tokens|parameters|steps|words|rows|years)")
    is_a_name = found[0] in ("401k", "4k", "8k", "3M") or number.startswith("0.")
    if counts or (letter in ("k", "M", "bn") and not is_a_name and not follows(found, _LABELS)):
        return f"{number} {_SCALES[letter]}"
    return found[0]


def _per(found: Found) -> str:
    name, power = _name(found[1], plural=False), _POWERS.get((found[2] or " ")[-1])
    if power and name == "second":
        return " per second squared"
    return f" per {power} {name}" if power else f" per {name}"


def _height(found: Found) -> str:
    feet, inches = found.groups()
    return f"{feet} {_name('ft', feet != '1')} {inches} {_name('in', inches != '1')}"


def _amps(found: Found) -> str:
    return found[0] if follows(found, _LABELS) else f"{found[1]} amps"


def _inches(found: Found) -> str:
    closes_a_quote = found.string.count('"', 0, found.start()) % 2 and found[2] == '"'
    plural = found[1] != "1" and not describes(found)
    return found[0] if closes_a_quote else f"{found[1]} {_name('in', plural)}"


_RULES = rules(
    (r"(?<=\d) ?[°º] ?(?=[CFK]\b)", "°"),
    (r"(?<=\d)° ?(\d+)['\u2032] ?([\d.]+)[\"″]", r"° \1 minutes \2 seconds "),
    (r"(?<=\d)° ?(\d+)['\u2032]", r"° \1 minutes "),
    (
        r"(°|\d minutes|\d seconds) *([NSEW])\b",
        lambda found: f"{found[1]} {_COMPASS[found[2]]}",
    ),
    (r"\b(\d)['\u2019\u2032] ?(\d\d?)(?:[\"\u201d″]|''|\b)", _height),
    (rf"{_BEGIN}({NUMBER})(″|\"(?= [a-z]))", _inches),
    (r"(?<=\d)(?:\u2032|['\u2019](?= (?:tall|wide|long|high|deep)\b))", " ft"),
    (r"\b(\d+h)(?=\d+m)|\b(\d+m)(?=\d+s\b)", r"\1\2 "),
    (r"(?<=\dh )(\d+)m(?![a-z])|\b(\d+)m(?= \d+s\b)", r"\1\2min "),
    (rf"(?<=\d)( ?{_UNIT}|%) ?{DASH} ?(?={NUMBER} ?(?:{_UNIT}\b|[%°]))", r"\1 to "),
    (rf"{_BEGIN}({NUMBER})({any_of(_SCALES)})\b", _scaled),
    (
        rf"{_BEGIN}(?:(?P<low>{NUMBER}) ?{DASH} ?)?(?P<amount>{_AMOUNT}(?: [mb]illion)?)"
        rf"(?P<gap>[ -]?)(?:(?P<kind>sq|cu|fl)\.? ?)?(?P<unit>{_UNIT})"
        rf"(?P<power>\^?[23²³])?(?![\w'\u2019&]|\.\w)(?P<stop>{INNER_STOP})",
        _measure,
    ),
    (r"(?<=degrees )[CF]\b", lambda found: {"C": "Celsius", "F": "Fahrenheit"}[found[0]]),
    (rf"{_BEGIN}(?!1 )({NUMBER}) A(?=[.,]| (?:at|and|of|or)\b)", _amps),
    (r"°([CF])\b", lambda found: " " + _name(found[0], plural=True)),
    (r"\b(km/h|m/s)\b", lambda found: _name(found[1][:-2], plural=True) + found[1][-2:]),
)
_RATE = re.compile(rf"(?: ?/ ?| per )({_PER})(\^?[23²³])?(?![\w/])")


def read(text: str) -> str:
    # A stroke is "per" after an amount, as in "$5/month" and "30 tokens/s", and not in "day/night".
    amount = r"\d[\w.,]*(?: [a-zA-Z]+){0,4}|per \w+|\w*meters"
    return _RATE.sub(
        lambda found: _per(found) if follows(found, amount) else found[0], apply(_RULES, text)
    )
