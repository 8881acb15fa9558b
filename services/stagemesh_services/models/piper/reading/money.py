"""Amounts of money: the currency comes after its number."""

from __future__ import annotations

import re

from stagemesh_services.models.piper.reading.rules import (
    DASH,
    START,
    Found,
    any_of,
    apply,
    describes,
    pairs,
    quantity,
    rules,
)

# One, several, and the same of its hundredth.
_CURRENCIES = pairs(
    "$=dollar,dollars,cent,cents; US$ USD=US dollar,US dollars,cent,cents; "
    "C$ CA$ CAD=Canadian dollar,Canadian dollars,cent,cents; "
    "A$ AU$ AUD=Australian dollar,Australian dollars,cent,cents; "
    "NZ$ NZD=New Zealand dollar,New Zealand dollars,cent,cents; "
    "HK$ HKD=Hong Kong dollar,Hong Kong dollars,cent,cents; "
    "S$ SGD=Singapore dollar,Singapore dollars,cent,cents; "
    "€ EUR=euro,euros,cent,cents; £ GBP=pound,pounds,penny,pence; ¥ JPY=yen,yen; "
    "CNY RMB CN¥=yuan,yuan; ₹ INR Rs Rs.=rupee,rupees; ₩ KRW=won,won; ₽ RUB=ruble,rubles; "
    "CHF=Swiss franc,Swiss francs; R$ BRL=real,reais; ₱ MXN MX$=peso,pesos; ₺=lira,lira; "
    "₪=shekel,shekels; ₦=naira,naira; ₴=hryvnia,hryvnias; ₫=dong,dong; ฿=baht,baht; "
    "₿ BTC=bitcoin,bitcoin; ¢=cent,cents"
)
_SCALES = pairs("k=thousand; m mm mn mil=million; b bn=billion; t tn=trillion")
_SIGN = any_of(_CURRENCIES)
_CODE = any_of(name for name in _CURRENCIES if name.isupper() and name.isalpha())
_AMOUNT = (
    r"(?:\d{1,3}(?:\.\d{3})+,\d\d|\d{1,3}(?:,\d\d)*(?:,\d{3})+(?:\.\d+)?|\d+,\d\d|\d*\.\d+|\d+)"
    r"(?!\d)"
)
_SCALE = rf"(?ai:{any_of(_SCALES)}| ?(?:bn|mn|thousand|million|billion|trillion|lakh|crore))\b"
_LOW = rf"(?P<low>{_AMOUNT})(?P<low_scale>{_SCALE})?"
_HIGH = rf"(?P<high>{_AMOUNT})(?P<scale>{_SCALE})?"


def _number(written: str) -> str:
    if re.search(r",\d\d$", written):  # as much of Europe writes it
        written = written.replace(".", "").replace(",", ".")
    whole, point, part = written.replace(",", "").partition(".")
    return (whole or "0") + point + part


def _scaled(number: str, scale: str | None) -> str:
    scale = (scale or "").strip().lower()
    return f"{quantity(number.removesuffix('.00'))} {_SCALES.get(scale, scale)}".strip()


def _amount(number: str, scale: str | None, names: list[str], singular: bool) -> str:
    whole, _, part = number.partition(".")
    if scale or len(part) > 2 or len(names) < 4:
        said = _scaled(number, scale)
        return f"{said} {names[0 if singular or said == '1' else 1]}"
    hundredths = int(part.ljust(2, "0"))
    large = f"{quantity(whole)} {names[0 if singular or whole == '1' else 1]}"
    small = f"{hundredths} {names[2 if singular or hundredths == 1 else 3]}"
    if not hundredths:
        return large
    return f"{large} and {small}" if whole.strip("0") else small


def _money(found: Found) -> str:
    parts = found.groupdict()
    names = _CURRENCIES[parts.get("code") or found["sign"]].split(",")
    said = _amount(_number(found["high"]), found["scale"], names, describes(found))
    if found["low"]:
        low, scale = _number(found["low"]), found["low_scale"]
        has_cents = "." in low and not scale and not found["scale"]
        said = f"{_amount(low, None, names, False) if has_cents else _scaled(low, scale)} to {said}"
    minus = "minus " if parts.get("minus") or parts.get("inner_minus") else ""
    return minus + said + (" " if found.string[found.end() :][:1].isalnum() else "")


def _minus(found: Found) -> str:
    """Between two amounts, a dash is a range only if they rise and make no sum."""
    low, high = (float(_number(each)) for each in (found["low"], found["high"]))
    is_falling = low > high and found["low_scale"] == found["scale"]
    return f"{found['first']} \u2212 " if is_falling or found["sum"] else found[0]


_RULES = rules(
    (
        rf"(?P<first>{_SIGN}{_LOW}) ?[-\u2013] ?(?={_SIGN}{_HIGH}(?P<sum> ?[=+]| - {_SIGN})?)",
        _minus,
    ),
    (rf"{START}([2-9]|[1-9]\d)p\b(?![.-]\w| ?[-+=])", r"\1 pence"),
    (r"(?<=[a-z])(?=[$€£]\d)", " "),
    (
        rf"(?<![\w$])(?P<minus>[-\u2212])?(?P<sign>{_SIGN}) ?(?P<inner_minus>[-\u2212])?"
        rf"(?:{_LOW}(?:{DASH}(?P=sign)?| {DASH} (?P=sign)"
        rf"| to (?P=sign)?(?={_AMOUNT}{_SCALE}(?! people| users))))?{_HIGH}"
        rf"(?: (?P<code>{_CODE})\b| (?:dollars?|euros?|pounds?)\b)?",
        _money,
    ),
    (rf"{START}(?:{_LOW}{DASH})?{_HIGH} ?(?P<sign>{_SIGN})(?!\w)", _money),
)


def read(text: str) -> str:
    return apply(_RULES, text)
