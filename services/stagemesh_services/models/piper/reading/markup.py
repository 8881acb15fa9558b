"""Takes Markdown, HTML and TeX out of a piece of text, in any language.

A parser needs the whole document, but a piece may hold half of a bold phrase or one row of a table.
"""

from __future__ import annotations

import html
import unicodedata

from stagemesh_services.models.piper.reading.rules import (
    Found,
    any_of,
    apply,
    follows,
    pairs,
    rules,
)

_TAGS = (
    "a b i u p s em strong code pre span div ul ol li h1 h2 h3 h4 h5 h6 small mark kbd del ins sub "
    "sup img table thead tbody tr td th blockquote details summary speak break br hr"
)
_TEX = pairs(
    "times cdot=\u00d7; div=÷; pm=±; le leq=≤; ge geq=≥; ne neq=≠; approx=≈; infty=∞; sqrt=√; "
    "to rightarrow=→; text mathrm mathbf boxed left right quad="
)
_LOOKALIKES = {"\u2010": "-", "\u2011": "-", "\u2012": "-", "\u00b4": "'"}
# A piece that goes on with a line begins with this, so that `^` does not match there.
_MID_LINE = "\0"


def _row(found: Found) -> str:
    cells = [cell.strip() for cell in found[0].split("|")]
    return ", ".join(filter(None, cells))


def _star(found: Found) -> str:
    """Times, unless the sign itself is meant, as in "SELECT * FROM" and "press * now"."""
    is_named = follows(found, "select|import|press|dial|the|or|and|with|use")
    return " \u2217 " if is_named else " \u00d7 "


_RULES = rules(
    (r"<!--.*?-->", " "),
    (r"^[ \t]*(?:```+|~~~+)[\w+#-]*[ \t]*$", ""),  # a code fence and its language
    (r"^[ \t|:=*_+-]+$", ""),  # a rule, or the line under a heading or a table's head
    (r"^[ \t]*(?:>+ (?![\d$])|>{2,} ?|[-+*•] +|#{1,6} +)+(?:\[[ ]\] )?", ""),
    (r"^\[[xX]\] ", "✓ "),
    (r" #+[ \t]*$|\[\^\w+\]:?", ""),  # a heading's end, and a footnote's mark
    # A link or an image, and not a call such as f[0](5).
    (r"(?:!|(?<![a-zA-Z\d]))\[((?:[^\[\]]|\[[^\[\]]*\])*)\]\((?:[^()]|\([^()]*\))*\)", r"\1"),
    (r"(?<=\])\((?:https?://|/)[^\s()]*\)", ""),
    (r"(?<!\w)\[([^\[\]]+)\]\[\w*\]", r"\1"),
    (r"<((?:https?://|mailto:|[\w.+-]+@)[^\s<>]+)>", r"\1"),
    (r"(?<=\w)<sup>", "^"),
    # A tag that is talked about.
    (r"(?<=`)</?(\w+) ?/?>(?=`)|<(\w+)>(?= (?:tag|element))", r"\1\2"),
    (rf"</?{any_of(_TAGS.split())}(?: +[\w-]+=(?:\"[^\"]*\"|'[^']*'|[^\s\"'>]+))* ?/?>", " "),
    (r"&(?:[a-zA-Z]+|#\d{1,7}|#x[\da-fA-F]{1,6});", lambda found: html.unescape(found[0])),
    (r"\$\$(?=[^$\s])|(?<=[^$\s])\$\$|^\$\$$|\\[()\[\]]", " "),
    (r"(?<![\w$])\$(?=[^\s$])((?!\d)[^$\n]*|[^$\n]*[=^\\][^$\n]*)(?<=\S)\$(?![\w{(])", r"\1"),
    (r"(?<![\w|])\|(-?\w(?: ?[-+] ?\w)?)\|(?![\w|])", "\u2223\\1\u2223"),
    (r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r" \1/\2 "),
    (r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r" \1 ÷ \2 "),
    (rf"\\({any_of(_TEX)})(?![a-zA-Z])", lambda found: f" {_TEX[found[1]]} "),
    (r"\^\{([^{}]*)\}", r"^\1"),
    (r"\\([*_#$%&.!|~`+-])", r"\1"),
    (r"^[ \t]*\|.*|^.*\|[ \t]*$", _row),
    (r"(?<=\S) \| (?=\S)", ", "),
    (r"(?<=\d)\*\*(?=\d)|(?<=\w) \*\* (?=\w)", "^"),
    (r"(?<=[\d)])\*(?=[\w(])|(?<=\w)\*(?=\d)|(?<=\b\w)\*(?=\w\b)", " \u00d7 "),
    (r"(?<=\S) \*(?= \S)|(?<=[Pp]ress) \*(?![\w*])", _star),
    (r"(?<=\w)\*(?=\w)", " "),
    (r"\*+|`+|~~+|(?<![^\W_])_+|_+(?![^\W_])", ""),
    (r"(?<!\S)==(\w[^=\n]*)(?<=\S)==|={4,}", r"\1"),
)


def strip(text: str, starts_line: bool) -> str:
    text = "".join(map(_plain, unicodedata.normalize("NFC", text.replace("\r\n", "\n"))))
    return apply(_RULES, text if starts_line else _MID_LINE + text).replace(_MID_LINE, "")


def _plain(letter: str) -> str:
    """espeak reads a styled letter as its number in Unicode."""
    if letter in "\n\u200c\u200d":  # The joiners are a part of spelling, and of emoji.
        return letter
    category = unicodedata.category(letter)
    if category in ("Cc", "Cs", "Co", "Zs", "Zl", "Zp") or letter == "\u200b":
        return " "
    if category == "Cf":
        return ""
    if letter in _LOOKALIKES:
        return _LOOKALIKES[letter]
    kind = unicodedata.decomposition(letter).partition(" ")[0]
    is_styled = kind in ("<font>", "<circle>", "<square>") or (
        kind == "<wide>" and not category.startswith("P")
    )
    if is_styled or "\ufb00" <= letter <= "\ufb06" or letter in "℃℉\uff05":
        return unicodedata.normalize("NFKC", letter)
    return letter
