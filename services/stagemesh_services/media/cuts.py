"""Whether a cut would fall inside something that is read as one, such as "$5 million" or a link.

Each function gets the text before the cut, and the rest of the text as far as it is known. It gives
None where only the next character can tell. That mostly comes in the same token as the space.
"""

from __future__ import annotations

import re
import unicodedata

# A bracket that is never closed holds the text back for no longer than this.
_REACH = 200
_WORD_REACH = 48

# What a full stop can follow without ending the sentence.
_NOT_AN_END = re.compile(
    r"""(?: \b(?i:mrs?|ms|dr|prof|sr|jr|st|mt|vs|etc|inc|ltd|corp|dept|approx|cf|vol|al)
          | \b(?:Jan|Feb|Aug|Sept?|Oct|Nov|Dec|Fig|Gen|Gov|Sen|Rev|Capt|Lt|Col|Sgt|Ave)
          | \b(?:Rep|Pres|Hon|Fr|Ft|v)
          | (?<![\w\u00b0])[A-HJ-Z]          # an initial
          | \b[A-Za-z]{1,2}\.[A-Za-z]        # e.g., U.S., Ph.D.
          | (?:^|[\n:])[\s*#]*\d{1,3}        # the number of a list item
        )\Z""",
    re.VERBOSE,
)
# These end a sentence too, but not before a digit or a small letter.
_MAY_GO_ON = re.compile(
    r"""(?: \b(?i:nos?|pp?|pg|ch|fig|eq|art|ext|apt|ste|est|ca?|tel|ver|rs)
          | \b(?:Mar|Apr|Ju[nl]|Mon|Tues?|Wed|Thu|Thurs?|Fri|Sat|Sun|Blvd|Rd|Ln|Hwy|Co|Bros)
          | \b(?i:govt|misc|avg|appt|incl|excl)
          | (?<![a-zA-Z])(?:sq|cu|fl|ft|yds?|mi|oz|lbs?|gal|qt|[tT]b?sp|secs?|mins?|hrs?|mos?|yrs?)
          | \d[ ]?(?:in|[kcm]?[mgl])
        )\Z""",
    re.VERBOSE,
)
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Ju[nl]|Aug|Sep|Oct|Nov|Dec)[a-z]*\.?"
_DAY_OF_A_MONTH = re.compile(rf"(?:\b{_MONTH} [\d\u2013-]+(?:st|nd|rd|th)?|\d {_MONTH}),\Z")
_SHORT_WEEKDAY = re.compile(r"\b(?:Mon|Tues?|Wed|Thu|Thurs?|Fri|Sat|Sun)\.?,\Z")
_LINK = re.compile(r"://|www\.|\w\.\w+/")
_OPEN_MARKUP = re.compile(
    r"""(?: \[[^\[\]]* | \]\((?:[^()]|\([^()]*\))*(?:\([^()]*)? | <[a-z]+[ ][\w-]+=[^<>]* | <[a-z]+
          | \\\([^)]* )\Z""",
    re.VERBOSE,
)
_PLAIN_WORD = re.compile(r"[*_\"'(\u201c]*[^\s\d/@$<>=+^]+")
# They decide how a number is read, from two words before it.
_CUES = ("code", "pin", "zip", "ratio", "odds", "said", "says")


def in_markup(before: str) -> bool:
    """In a Markdown link, a span of code or an HTML tag."""
    line = before[-_REACH:].rpartition("\n")[2]
    return bool(line.count("`") % 2 or _OPEN_MARKUP.search(line))


def in_link(before: str) -> bool:
    words = before[-2 * _REACH :].rsplit(maxsplit=1)
    return bool(words and not before[-1].isspace() and _LINK.search(words[-1]))


def may_cut_at_stop(before: str, after: str) -> bool | None:
    """`before` lacks the full stop."""
    if _NOT_AN_END.search(before, max(len(before) - _WORD_REACH, 0)):
        return False
    if not _MAY_GO_ON.search(before[-_WORD_REACH:]):
        return True
    following = _next(after)
    return not (following.isdigit() or following.islower()) if following else None


def may_cut_at_pause(before: str, after: str) -> bool | None:
    """`before` ends with the comma, colon or dash."""
    tail, following = before[-_WORD_REACH:], _next(after)
    if _SHORT_WEEKDAY.search(tail) or re.search(r"\d\w*\u2014\Z", tail):
        return False
    if in_link(before):
        return after[0].isspace() if after else None
    if _DAY_OF_A_MONTH.search(tail) or tail.endswith(":"):
        is_its_value = following and (
            following.isdigit() or unicodedata.category(following) == "So"
        )
        return not is_its_value if following else None
    return True


def may_cut_at_space(before: str, after: str) -> bool | None:
    """Only between plain words. A unit, a month or a name may follow a number or a word."""
    words = before[-_WORD_REACH:].split()[-2:]
    if not all(map(_PLAIN_WORD.fullmatch, words)) or words[-1].lower() in _CUES:
        return False
    if not (following := _next(after)):
        return None
    is_shouted = len(words[-1]) > 3 and words[-1].isupper()
    return following.isalpha() and (is_shouted or not following.isupper())


def _next(after: str) -> str:
    return after.lstrip(" \t")[:1]
