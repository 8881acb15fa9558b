"""Why an HTTP request could not be parsed, in words that hold none of its bytes.

aiohttp's own words quote the line at fault, which is often the one with the token.
"""

from __future__ import annotations

import re

from aiohttp import http_exceptions as http

# The C parser gives a fixed reason, and then the request's line.
_C_REASON = re.compile(r"(?:Bad status line:\n  )?([ -~]{1,100}):\n\n  b")
_REASONS = {
    http.InvalidHeader: "a header has a name or a value that is not allowed",
    http.BadHttpMethod: "it does not start with an HTTP method",
    http.BadStatusLine: "its first line is not METHOD PATH HTTP/1.1",
    http.InvalidURLError: "its URL is not valid",
    http.ContentEncodingError: "its body cannot be decoded as its Content-Encoding says",
    http.PayloadEncodingError: "its body does not fit its Transfer-Encoding or Content-Length",
}
_CR_HINT = "; a line has a stray carriage return, as when a token's file was saved with CRLF"


def cause_of(error: BaseException | None) -> str:
    """Empty unless a parser's error is the error, or led to it."""
    seen = set()
    while not isinstance(error, http.HttpProcessingError):
        if error is None or id(error) in seen:
            return ""
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    has_cr = re.search(r"\\r(?!\\n)", error.message) and not isinstance(error, http.BadHttpMethod)
    return f"the HTTP request is malformed: {_reason(error)}{_CR_HINT if has_cr else ''}"


def _reason(error: http.HttpProcessingError) -> str:
    if isinstance(error, http.LineTooLong):
        return f"a line of it is longer than {error.args[1]} bytes"
    if error.message.startswith("Received HTTPS"):
        return "it is HTTPS, and this port has no TLS"
    if found := _C_REASON.match(error.message):
        return found[1]
    for kind, reason in _REASONS.items():
        if isinstance(error, kind):
            return reason
    # The rest are fixed sentences, and whatever a later aiohttp adds would come after a colon.
    return error.message.partition(": ")[0][:100]
