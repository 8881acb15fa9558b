"""HTTP/2's header blocks (RFC 7541), for a connection that allows no dynamic table."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice

_INDEXED, _HUFFMAN, _MORE = 0x80, 0x80, 0x80
_TO_BE_INDEXED, _TABLE_SIZE, _NEVER_INDEXED = 0x40, 0x20, 0x10
# Huffman's code is canonical: the codes of one length count up in the order of their signs.
_SIGNS_BY_BITS = {
    5: "012aceiost",
    6: " %-./3456789=A_bdfghlmnpru",
    7: ":BCDEFGHIJKLMNOPQRSTUVWYjkqvwxyz",
    8: "&*,;XZ",
    10: '!"()?',
    11: "'+|",
    12: "#>",
    13: "\0$@[]~",
    14: "^}",
    15: "<`{",
    19: "\\",
}


def encode(headers: Iterable[tuple[str, str]]) -> bytes:
    block = bytearray()
    for header in headers:
        block.append(_NEVER_INDEXED)
        for text in map(str.encode, header):
            block.append(min(len(text), 0x7F))
            rest = len(text) - 0x7F
            while rest >= 0:
                block.append(rest & 0x7F | _MORE * (rest > 0x7F))
                rest = rest >> 7 or -1
            block += text
    return bytes(block)


def decode(block: bytes) -> dict[str, str]:
    """The headers whose names are spelled out, as a worker's status and its message are."""
    headers, rest = {}, iter(block)
    try:
        for first in rest:
            if first & _INDEXED:
                _number(first, 0x7F, rest)
            elif first & _TABLE_SIZE and not first & _TO_BE_INDEXED:
                _number(first, 0x1F, rest)
            else:
                has_known_name = _number(first, 0x3F if first & _TO_BE_INDEXED else 0x0F, rest)
                name, value = "" if has_known_name else _text(rest), _text(rest)
                if name and value:
                    headers[name] = value
    except StopIteration:
        raise ValueError("a header is cut short") from None
    return headers


def _number(first: int, mask: int, rest: Iterator[int]) -> int:
    number, shift, has_more = first & mask, 0, first & mask == mask
    while has_more:
        if shift > 21:
            raise ValueError("a number in a header is too long")
        byte = next(rest)
        number, shift, has_more = number + ((byte & 0x7F) << shift), shift + 7, bool(byte & _MORE)
    return number


def _text(rest: Iterator[int]) -> str:
    first = next(rest)
    text = bytes(islice(rest, _number(first, 0x7F, rest)))
    return _from_huffman(text) if first & _HUFFMAN else text.decode(errors="replace")


def _from_huffman(data: bytes) -> str:
    """As a proxy writes. The text ends before a sign that is not printable ASCII."""
    text, code, first, length = [], 0, 0, 0
    for bit in "".join(f"{byte:08b}" for byte in data):
        code, first, length = 2 * code + int(bit), 2 * first, length + 1
        signs = _SIGNS_BY_BITS.get(length, "")
        if code - first < len(signs):
            text.append(signs[code - first])
            code = first = length = 0
        elif length == max(_SIGNS_BY_BITS):
            break
        else:
            first += len(signs)
    return "".join(text)
