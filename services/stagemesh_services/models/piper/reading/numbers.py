"""The numbers that are not read as a plain count: codes, years, fractions, ranges and powers."""

from __future__ import annotations

import re
import unicodedata

from stagemesh_services.models.piper.reading.dates import MONTHS
from stagemesh_services.models.piper.reading.rules import (
    DASH,
    END,
    NUMBER,
    START,
    Found,
    apply,
    follows,
    ordinal,
    pairs,
    precedes,
    quantity,
    rules,
)

_PARTS = pairs(
    "2=half; 3=third; 4=quarter; 5=fifth; 6=sixth; 7=seventh; 8=eighth; 9=ninth; 10=tenth; "
    "12=twelfth; 16=sixteenth; 32=thirty-second; 100=hundredth; 1000=thousandth"
)
_DECADES = pairs(
    "00=hundreds; 10=tens; 20=twenties; 30=thirties; 40=forties; 50=fifties; 60=sixties; "
    "70=seventies; 80=eighties; 90=nineties"
)
_BEFORE_A_YEAR = (
    r"in|since|from|until|till|by|year|circa|c\.|before|after|during|between|early|late|mid-?|born|"
    rf"died|AD|©|\(|(?:spring|summer|fall|autumn|winter|class|war) of|\d\d \d\d (?:and|to)|"
    rf"(?:{'|'.join(MONTHS)})(?: \d+[a-z]+,?)?"
)
_COUNTED = r" (?!was|is|has|as)(?:[a-z]+[^\Wsu]s|people|men|feet)\b| ?[%=+]"
_MEASURES = r" (?:cup|teaspoon|tablespoon|pound|ounce|inch|mile|gallon|liter|hour)\b"
_IS_A_SUM = r"[=+\u00d7÷]"
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻ⁿ", "0123456789-n")
_ROMAN = r"(?=[IVX])X{0,3}(?:IX|IV|V?I{0,3})\b"
_RULERS = (
    "Henry|Edward|George|Charles|James|William|Richard|Elizabeth|Mary|Louis|Philip|Napoleon|Peter|"
    "Catherine|Alexander|Nicholas|Frederick|Wilhelm|Ramesses|Paul|Pius|Leo|Benedict|John|Gregory"
)
_BEFORE_LETTERS = "an|the|by|via|g[eo]t|give|gave|given|needs?|with"
_NUMBERED = "war|chapter|part|act|scene|book|volume|phase|stage|type|class|title|article|section"


def _digits(found: Found) -> str:
    groups = (" ".join(group) for group in re.findall(r"\d+", found[0]))
    return ("plus " if found[0].startswith("+") else "") + ", ".join(groups)


def _local_phone(found: Found) -> str:
    is_range = found[1].endswith("0") and found[2].endswith("00")
    is_called = follows(found, r"(?:call|phone|tel|dial|fax|number)\b.*")
    return found[0] if is_range and not is_called else _digits(found)


def _spaced(found: Found) -> str:
    """1 250 000 is an amount. A phone number's groups look the same, but it starts with three."""
    is_an_amount = found[0].index(" ") < 3 or found[0].endswith("000")
    return found[0].replace(" ", ",") if is_an_amount and not follows(found, r"\+") else found[0]


def _code(found: Found) -> str:
    names = r"(?:zip|code|pin|extension|ext\.?)(?: is|:)?"
    is_emergency = found[0] in ("911", "999", "112") and follows(found, r"call\w*|dial\w*")
    is_postal = re.fullmatch(r"\d{5}(?<!000)", found[0]) and follows(found, "(?-i:[A-Z]{2})")
    return _digits(found) if is_emergency or is_postal or follows(found, names) else found[0]


def _dotted(found: Found) -> str:
    parts = found[0].split(".")
    if len(parts) == 4:  # an IP address
        return " dot ".join(" ".join(part) if len(part) == 3 else part for part in parts)
    if all(len(part) == 3 for part in parts[1:]):  # 1.000.000
        return ",".join(parts)
    return " point ".join(parts)


def _version(found: Found) -> str:
    names = r"version|release|python|ruby|node|go|ubuntu|macos|ios|linux|section"
    return found[0].replace(".", " point ") if follows(found, names) else found[0]


def _say_year(year: str) -> str:
    century, rest = year[:2], year[2:]
    if century[1] == "0" and rest[0] == "0":  # 2005 is a plain count
        return quantity(year)
    return f"{century} {'hundred' if rest == '00' else re.sub('^0', 'oh ', rest)}"


def _year(found: Found) -> str:
    counts = precedes(found, _COUNTED)
    is_dated = follows(found, _BEFORE_A_YEAR) or precedes(found, r" (?:AD|BCE?|CE)\b")
    is_year = (is_dated or found[0] >= "1900") and not counts
    return _say_year(found[0]) if is_year or follows(found, "in|since") else found[0]


def _years(found: Found) -> str:
    first, last = found.groups()
    if first.endswith("00") and precedes(found, _COUNTED):
        return f"{quantity(first)} to {quantity(last)}"
    return f"{_say_year(first)} to {_say_year(last) if len(last) == 4 else last}"


def _decade(found: Found) -> str:
    century, decade = found.groups()
    if decade == "00" and (century or "0").endswith("0"):
        return f"{century[0] if century else 2} thousands"
    return f"{century or ''} {_DECADES[decade]}"


def _fraction(found: Found) -> str:
    whole, top, bottom = found.groups()
    is_proper = top.isdecimal() and bottom in _PARTS and 0 < int(top) < int(bottom)
    is_rating = follows(found, r"(?:rat|scor|gave|give|got)\w*\b[^.]*") or precedes(found, " stars")
    if not whole and (is_rating or (bottom in ("5", "10", "100") and not is_proper)):
        return f"{top} out of {bottom}"
    if not whole and bottom in ("10", "100") and top != "1" and not precedes(found, " of"):
        return f"{top} out of {bottom}"
    if not is_proper or (top, bottom) == ("9", "11"):
        is_a_name = f"{top}/{bottom}" in ("24/7", "9/11", "50/50", "20/20")
        return f"{whole or ''} {top} {'' if is_a_name else 'over'} {bottom}"
    name = _PARTS[bottom] + "s" * (top != "1")
    if whole:
        article = "an" if bottom == "8" else "a"
        return f"{whole} and {article if top == '1' else top} {name}"
    if precedes(found, _MEASURES) and not follows(found, "an?"):
        article = "an" if precedes(found, " [oih]") else "a"
        return f"half {article}" if name == "half" else f"{top} {name} of {article}"
    return f"{top} {name}"


def _dash(found: Found) -> str:
    low, gap, high = found.groups()
    is_falling = float(low.replace(",", "")) > float(high.replace(",", ""))
    is_sum = re.search(_IS_A_SUM, found.string) and (
        precedes(found, rf"{NUMBER}\)? ?(?:{_IS_A_SUM}|- )")
        or follows(found, rf".*{_IS_A_SUM} ?\(?")
    )
    is_asked = follows(found, r"what(?: is|['\u2019]s)|calculate|compute|solve|evaluate")
    if "~" not in gap and (is_sum or is_asked or (gap == " - " and is_falling)):
        return f"{quantity(low)} minus "
    return f"{low} to "


def _by_or_times(found: Found) -> str:
    is_a_size = found[0] == "x" or precedes(found, rf"{NUMBER} (?!is|equals|makes|and|plus)[a-z]")
    return " by " if is_a_size and "=" not in found.string else " times "


def _power(found: Found) -> str:
    power = (found[1] or found[0]).translate(_RAISED).replace("-", "minus ")
    return {"2": " squared ", "3": " cubed "}.get(power, f" to the power of {power} ")


def _scientific(found: Found) -> str:
    return f"{found[1]} times 10 to the power of {'minus ' * (found[2] == '-')}{int(found[3])}"


def _roman(found: Found) -> str:
    values = [{"I": 1, "V": 5, "X": 10}[letter] for letter in found[0].upper()]
    after = [*values[1:], 0]
    value = sum(-each if each < more else each for each, more in zip(values, after, strict=True))
    if len(values) == 1:  # "I" is mostly the speaker.
        is_named = re.search(r"\b[A-Z][a-z]+ $", found.string[: found.start()])
        if not is_named or precedes(found, r"['\u2019-]|\. [A-Z]"):
            return found[0]
        if found[0] == "I" and precedes(found, " [a-z]") and not follows(found, "world war"):
            return found[0]
    if follows(found, _RULERS):
        return f"the {ordinal(value)}"
    if follows(found, _NUMBERED):
        return str(value)
    # espeak would say "roman four".
    is_letters = len(values) == 1 or found[0] in ("XX", "XXX") or follows(found, _BEFORE_LETTERS)
    return " ".join(found[0]) if is_letters else str(value)


_CODES = rules(
    (rf"{START}(?<!\d )[1-9]\d{{0,2}}(?: \d{{3}}){{2,}}{END}(?! \d)", _spaced),
    (r"\b1-8\d\d-(?=[A-Z])", lambda found: _digits(found) + ", "),
    (r"(?<![\w+])\+\d{1,3}(?:[ .-]?\(?\d{2,4}\)?){3,5}(?!\d|,\d)", _digits),
    (rf"(?<![\w.$-])(?:1[ .-])?(?:\(\d{{3}}\) ?|\d{{3}}[ .-])\d{{3}}[ .-]\d{{4}}{END}", _digits),
    (rf"{START}\d{{4}}(?: \d{{4}}){{3}}{END}|{START}0\d{{2,4}}(?: \d{{3,6}}){{1,2}}{END}", _digits),
    (rf"{START}(?<!-)(?:\d+(?:-\d+){{2,}}|\d{{5}}-\d{{4}}){END}(?! ?=)", _digits),
    (rf"(?<![\w.,$€£-])(\d{{3}})-(\d{{4}}){END}", _local_phone),
    (rf"(?<![\w.,$€£])\d{{10,}}(?<!000){END}|\d{{19,}}", _digits),
    (rf"{START}\d{{3,9}}{END}", _code),
    (r"(?<![\w.])(?<!version )[vV](?=\d+\.\d)", "version "),
    (r"(?<![\d.])\d+(?:\.\d+){2,}(?!\d|,\d)", _dotted),
    (rf"{START}\d+\.[1-9]\d{END}", _version),
    (r"(?<=\d)[_ ](?=000\b)|(?<=\d)_(?=\d{3})", ","),
    (rf"{START}({NUMBER})[eE]([-+]?)(\d{{1,3}}){END}", _scientific),
    (r"\b0x([\da-fA-F]+)\b", lambda found: "0 x " + " ".join(found[1].upper())),
)
_RULES = rules(
    (r"[¼-¾⅐-⅞]", lambda found: " " + unicodedata.normalize("NFKC", found[0])),
    (r"(?<=\d)\u2044(?=\d)", "/"),
    (r"(?<![\w.)])\.(?=\d)", "0."),
    (r"\^\(?(-?\d+(?:\.\d+)?|[a-z]\b)\)?|(?<=[\w)])[⁰¹²³⁴-⁹⁻ⁿ]+", _power),
    (
        rf"{START}(1[1-9]\d\d|20\d\d)(?: ?{DASH} ?|/)(1\d{{3}}|20\d\d|(?<! )\d\d){END}(?! ?=)",
        _years,
    ),
    (r"(?<![\w.])(?:(1\d|20)|['\u2019]|(?=[1-9]))(\d0)['\u2019]?s\b", _decade),
    (r"\b1(0{2,3})s\b", lambda found: "hundreds" if found[1] == "00" else "thousands"),
    (rf"{START}(?:(\d{{1,3}})(?: +|-))?({NUMBER})/(\d+)(?:th|rd)?s?{END}", _fraction),
    (rf"{START}(?<![A-Za-z]-)({NUMBER})( ?{DASH} ?)(?=({NUMBER}))", _dash),
    (rf"(?<=\d)(st|nd|rd|th){DASH}(?=\d)", r"\1 to "),
    (rf"{START}(?:1[1-9]|20)\d\d{END}", _year),
    (r"(?<=\d):(?=\d)", " to "),
    (r"(?<=\d) ?x ?(?=\d)", _by_or_times),
    (
        r"(?<=\d)x\b(?! ?[-+=<>^/\u00d7])(?! (?:squared|cubed))",
        lambda found: found[0] if "=" in found.string else " times",
    ),
    (r"\b\d{1,3}(?:,\d\d)+,\d{3}\b", lambda found: found[0].replace(",", "")),
    (r"(?<=\d),(?=\d{3}(?:st|nd|rd|th)\b)", ""),
    (rf"\b{_ROMAN}(?<=[IVX])|\b(?:ii|iii|iv|vii|viii)\b", _roman),
)


def read_codes(text: str) -> str:
    """Those whose parts would pass for amounts: phone numbers, versions and the like."""
    return apply(_CODES, text)


def read(text: str) -> str:
    return apply(_RULES, text)
