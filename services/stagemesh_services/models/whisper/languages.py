"""Languages as clients name them, and the choice of one for a stretch of speech."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from stagemesh import invalid, unknown_name

# Their writing has no spaces between words.
UNSPACED = ("zh", "ja", "th", "lo", "my", "km", "yue")
_CODES = TO_LANGUAGE_CODE | {"cmn": "zh", "fil": "tl", "iw": "he", "jv": "jw", "nb": "no"}
# How much likelier another language must be, to take over from the one that was last spoken. A
# word or two is too little to tell a language by.
_ODDS, _SHORT_ODDS, SHORT_SECONDS = 3, 30, 1.2


def code_of(given: object, known: Collection[str], param: str) -> str | None:
    """Of "en", "en-US" or "English". None for what leaves the choice to us."""
    name = str(given).strip().lower()
    if given is None or name in ("", "auto"):
        return None
    first = name.replace("_", "-").partition("-")[0]
    if (code := _CODES.get(first, first)) not in known:
        raise invalid(unknown_name("language", str(given), sorted(known)), param)
    return code


def name_of(code: str) -> str:
    return LANGUAGES.get(code, code)


def choose(
    chances: Mapping[str, float], allowed: Collection[str], last: str | None, seconds: float
) -> str:
    if last is not None and last in chances:
        odds = _SHORT_ODDS if seconds < SHORT_SECONDS else _ODDS
        chances = {**chances, last: chances[last] * odds}
    return max(allowed or chances, key=chances.__getitem__)
