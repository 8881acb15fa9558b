"""YAML text to a Document.

PyYAML parses, and this builds the values. Its own loader drops lines, lets the last duplicate key
win, and follows YAML 1.1, where `no` is false, `1e-4` is text and `10:30` is 630.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from stagemesh.limits import MIB
from stagemesh.pipeline.document import Document, Keys
from stagemesh.pipeline.errors import Origin, PipelineError

MAX_FILE_BYTES = 1 * MIB
MAX_DEPTH = 40
# With aliases written out, and a long text counted as one value per hundred characters.
MAX_VALUES = 100_000

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INT = re.compile(rf"[-+]?{_DIGITS}")
_PREFIXED_INT = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(rf"[-+]?(?:\.[0-9]+|{_DIGITS}(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE | re.ASCII)
_NO_BREAK_SPACE = re.compile(r"[ -]*(?:\w[\w-]*:)?\xa0")
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_file(path: Path) -> Document:
    source = str(path)
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PipelineError(f"cannot be read: {error.strerror}", Origin(source)) from None
    if len(raw) > MAX_FILE_BYTES:
        message = f"over {MAX_FILE_BYTES // MIB} MiB, too large for a pipeline file"
        raise PipelineError(message, Origin(source))
    return read_yaml(decode(raw, source), source)


def decode(raw: bytes, source: str) -> str:
    encoding = next((name for bom, name in _BOMS if raw.startswith(bom)), "utf-8")
    if encoding == "utf-8" and raw[:2].count(0) == 1:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        origin = Origin(source, raw.count(b"\n", 0, error.start) + 1)
        raise PipelineError("this is not UTF-8 text; save the file as UTF-8", origin) from None


def read_yaml(text: str, source: str) -> Document:
    document = Document(None, source)
    document.data = _unfold(_Reader(text.lstrip("\ufeff"), source).root(), (), document)
    return document


def unquoted(text: str) -> Any:
    """What `text` means without quotes."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if len(text) > 400:
        return text
    if _INT.fullmatch(text):
        return int(text)
    if _PREFIXED_INT.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return text


class _Node(NamedTuple):
    # A scalar, a list of nodes or a dict of nodes.
    value: Any
    line: int
    size: int = 1
    depth: int = 0


def _unfold(node: _Node, keys: Keys, document: Document) -> Any:
    document.origins[keys] = Origin(document.source, node.line)
    if isinstance(node.value, dict):
        return {key: _unfold(each, (*keys, key), document) for key, each in node.value.items()}
    if isinstance(node.value, list):
        return [_unfold(each, (*keys, index), document) for index, each in enumerate(node.value)]
    return node.value


class _Reader:
    def __init__(self, text: str, source: str) -> None:
        self.text = text
        self.source = source
        self.events: Iterator[Any] = yaml.parse(text, yaml.SafeLoader)
        self.anchors: dict[str, _Node] = {}
        self.line = 1
        self.values = 0

    def error(self, message: str, line: int | None = None) -> PipelineError:
        return PipelineError(message, Origin(self.source, line or self.line))

    def next(self) -> Any:
        try:
            event = next(self.events)
        except yaml.MarkedYAMLError as error:
            raise self.syntax_error(error) from None
        except yaml.reader.ReaderError as error:
            line = self.text.count("\n", 0, error.position) + 1
            raise self.error(f"U+{error.character:04X} cannot be in a YAML file", line) from None
        except (ValueError, OverflowError) as error:  # an escape that is no character
            raise self.error(f"not valid YAML: {error}") from None
        self.line = event.start_mark.line + 1
        return event

    def syntax_error(self, error: Any) -> PipelineError:
        mark, began = error.problem_mark, error.context_mark
        message = f"not valid YAML: {error.problem}"
        if self.text[mark.index : mark.index + 1] == "\t":
            message = "a tab; YAML takes only spaces here"
        elif line := self.no_break_space(mark.line + 1):
            return self.error("a no-break space (U+00A0); YAML takes only plain spaces here", line)
        elif "mapping values are not allowed" in message:
            message += "; check the indentation, and quote text that holds ': '"
        elif began and began.line != mark.line:
            message += f" ({error.context} that starts on line {began.line + 1})"
        return self.error(message, mark.line + 1)

    def no_break_space(self, last_line: int) -> int | None:
        """Text pasted from a web page has these, and the parser trips only some lines later."""
        lines = enumerate(self.text.splitlines()[:last_line], 1)
        return next((number for number, line in lines if _NO_BREAK_SPACE.match(line)), None)

    def root(self) -> _Node:
        found = _Node(None, 1)
        while not isinstance(event := self.next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent):
                node = self.node(event, 0)
                if node.value is not None:
                    if found.value is not None:
                        raise self.error("a second document; a file holds one pipeline", node.line)
                    found = node
        return found

    def node(self, event: Any, depth: int) -> _Node:
        line, before = self.line, self.values
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.error(f"*{event.anchor} has no finished &{event.anchor} before it")
            node = self.anchors[event.anchor]
            self.count(node.size, depth + node.depth)
            return node._replace(line=line)
        self.count(1, depth)
        self.anchors.pop(event.anchor, None)
        if isinstance(event, yaml.ScalarEvent):
            value, children = self.scalar(event), []
        elif event.tag:
            raise self.error(f"the tag '{event.tag}' is not supported")
        elif isinstance(event, yaml.SequenceStartEvent):
            value = children = [self.node(each, depth + 1) for each in self.until_end()]
        else:
            value = self.mapping(depth + 1)
            children = list(value.values())
        height = max((child.depth + 1 for child in children), default=0)
        node = _Node(value, line, self.values - before, height)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def count(self, values: int, depth: int) -> None:
        self.values += values
        if self.values > MAX_VALUES:
            raise self.error(f"more than {MAX_VALUES} values once aliases are written out")
        if depth > MAX_DEPTH:
            raise self.error(f"nested more than {MAX_DEPTH} levels deep")

    def until_end(self) -> Iterator[Any]:
        while not isinstance(event := self.next(), yaml.CollectionEndEvent):
            yield event

    def scalar(self, event: Any) -> Any:
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self.error(f"the tag '{event.tag}' is not supported")
        text = self.text_of(event)
        return text if event.style or event.tag else unquoted(text)

    def text_of(self, event: Any) -> str:
        self.count(len(event.value) // 100, 0)
        try:
            # JSON writes an emoji as two escapes.
            return event.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise self.error("a \\u escape that is half of a character") from None

    def mapping(self, depth: int) -> dict[str, _Node]:
        own: dict[str, _Node] = {}
        merged: dict[str, _Node] = {}
        for event in self.until_end():
            if not isinstance(event, yaml.ScalarEvent):
                raise self.error("a key must be text")
            key, line = self.text_of(event), self.line
            if key in own:
                raise self.error(f"duplicate key '{key}'; the first is on line {own[key].line}")
            node = self.node(self.next(), depth)
            if key != "<<" or event.style:
                own[key] = node._replace(line=line)
                continue
            for each in node.value if isinstance(node.value, list) else [node]:
                if not isinstance(each.value, dict):
                    raise self.error("<< takes a map or a list of maps", line)
                merged = each.value | merged
        return merged | own
