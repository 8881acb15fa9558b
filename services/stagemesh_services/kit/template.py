"""Messages to token ids, by a chat template. What a user wrote is never a control token."""

from __future__ import annotations

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer

from stagemesh import invalid, parts_of
from stagemesh.chunk import Message
from stagemesh.media import Medium
from stagemesh_services.kit.reshape import fitted, tools_as_text
from stagemesh_services.kit.tools import with_template_calls

# A Unicode noncharacter. It sits inside a spelling that a user wrote while the template runs.
_BREAK = "\ufdd0"
# Tokenizing takes 200 times a text's size in memory, so a long one is first counted in blocks.
_BLOCK = 1 << 16
_TOKENS_A_CUT = 16


def render(
    tokenizer: Any,
    messages: Sequence[Message],
    context_length: int,
    template: str | None = None,
    marks: Mapping[int, type] | None = None,
    **template_args: Any,
) -> list[Any]:
    """The ids of the conversation and the opening of its answer. It blocks: use a thread.

    `marks` maps each id that the template writes for a medium to `Image`, `Audio` or `Video`.
    The result has the part itself in that id's place. Without any template, it is the plain text.
    Messages that the template would refuse or drop are first joined or moved until it takes them.
    """
    messages = list(map(with_template_calls, messages))
    if not (template or tokenizer.chat_template):
        return plain_ids(tokenizer, messages, context_length)
    words = _words(tokenizer, str(template or tokenizer.chat_template))
    write = partial(
        tokenizer.apply_chat_template,
        chat_template=template,
        add_generation_prompt=True,
        tokenize=False,
        **words.escape(template_args),
    )
    messages = fitted(list(messages), write)
    try:
        text = write([words.escape(_for_template(m), m["role"] == "assistant") for m in messages])
    except Exception as error:  # a template may raise anything
        # Only what it raises on purpose is meant for a reader.
        is_worded = type(error) is TemplateError
        cause = str(error)[:500].replace(_BREAK, "") if is_worded else "it cannot read one of them"
        cause = f"the model's chat template refused the messages: {cause}"
        raise invalid(cause, "messages") from error
    ids = words.encode(text, context_length)
    if marks is None:
        return ids
    media = [part for each in messages for part in parts_of(each) if isinstance(part, Medium)]
    if [marks[token] for token in ids if token in marks] != list(map(type, media)):
        cause = "the model's chat template has no place for the media of these messages"
        raise invalid(cause, "messages")
    parts = iter(media)
    return [next(parts) if token in marks else token for token in ids]


def tokenize(tokenizer: Any, text: str, context_length: int | None = None) -> list[int]:
    """The ids of a user's text, with nothing around them."""
    words = _words(tokenizer, str(tokenizer.chat_template))
    return words.encode(words.escape(text), context_length)


def plain_ids(tokenizer: Any, messages: list[Message], context_length: int) -> list[int]:
    """One message a line, except that an answer carries on from what it answers."""
    text = "".join(
        ("\n" if index and message["role"] != "assistant" else "") + message["content"]
        for index, message in enumerate(tools_as_text(messages))
    )
    words = _words(tokenizer, str(tokenizer.chat_template))
    return words.encode(words.escape(text), context_length, framed=True)


def _for_template(message: Message) -> Message:
    if (parts := parts_of(message)) is not message.get("parts"):
        return message
    content: list[dict[str, str]] = []
    for part in parts:
        if not isinstance(part, str):
            content.append({"type": type(part).__name__.lower()})
        elif content and "text" in content[-1]:
            content[-1]["text"] += part  # or the halves of a spelling would meet unseen
        elif part:
            content.append({"type": "text", "text": part})
    return {name: each for name, each in message.items() if name != "parts"} | {"content": content}


class _Words:
    """A tokenizer's twin that knows its control tokens only by secret names.

    The template's own spellings are changed to those, and the text is then tokenized whole, since
    pieces of it would be tokenized differently at their edges.
    """

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        controls = {at: token for at, token in added.items() if _is_control(token, template)}
        secret = secrets.token_hex(12)
        self._names = {token.content: f"<{secret}{at}>" for at, token in controls.items()}
        self._control_ids = controls.keys() - {tokenizer.unk_token_id}
        self._spellings = re.compile(f"{_any_of(self._names)}(?!{_BREAK})")
        self._starts = _starts_of(self._names)
        # A model writes tags such as </think> in its answers, and its template looks for them.
        tags = {t.content for t in controls.values() if not t.special and _is_tag(t.content)}
        self._starts_in_answers = _starts_of(self._names.keys() - tags)

        self._twin = None
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            self._twin = twin = Tokenizer(backend.model)
            for part in ("normalizer", "pre_tokenizer", "post_processor"):
                if getattr(backend, part):
                    setattr(twin, part, getattr(backend, part))
            # New ids start at the vocabulary's size, which is too low where it has gaps.
            ids = twin.get_vocab().values()
            twin.add_tokens([f"[{secret}{gap}]" for gap in range(max(ids) + 1 - len(ids))])
            renamed = {at: _renamed(token, self._names) for at, token in added.items()}
            twin.add_tokens(list(renamed.values()))
            self._ids = {twin.token_to_id(token.content): at for at, token in renamed.items()}

    def escape(self, value: Any, is_answer: bool = False) -> Any:
        if isinstance(value, bytes):
            value = str(value)  # as a template would print them
        if isinstance(value, str):
            starts = self._starts_in_answers if is_answer else self._starts
            return starts.sub(rf"\g<0>{_BREAK}", value.replace(_BREAK, ""))
        if isinstance(value, dict):
            return {self.escape(name): self.escape(item, is_answer) for name, item in value.items()}
        return [self.escape(item, is_answer) for item in value] if type(value) is list else value

    def encode(self, text: str, context_length: int | None, framed: bool = False) -> list[int]:
        """`framed` adds what the tokenizer puts around any text, such as a start token."""
        if context_length and len(text) > _BLOCK:
            least = 0
            for start in range(0, len(text), _BLOCK):
                least += len(self.encode(text[start : start + _BLOCK], None)) - _TOKENS_A_CUT
                if least > context_length:
                    raise invalid(
                        f"the prompt has {len(text)} characters, "
                        f"but the context holds {context_length} tokens"
                    )
        if self._twin is None:
            if _BREAK in text:
                raise invalid("the text spells a control token, and this tokenizer would obey it")
            return self._tokenizer.encode(text, add_special_tokens=framed)
        text = self._spellings.sub(lambda found: self._names[found[0]], text).replace(_BREAK, "")
        # Unlike `encode`, this lets go of the GIL.
        (encoded,) = self._twin.encode_batch([text], add_special_tokens=framed)
        ids = []
        for token, is_frame in zip(encoded.ids, encoded.special_tokens_mask, strict=True):
            if token in self._ids or is_frame:
                ids.append(token if is_frame else self._ids[token])
            elif token in self._control_ids:  # The vocabulary proper has its spelling too.
                letters = self._twin.id_to_token(token) or ""
                ids += [each.id for c in letters for each in self._twin.model.tokenize(c)]
            else:
                ids.append(token)
        return ids


_words = lru_cache(8)(_Words)


def _is_control(token: Any, template: str) -> bool:
    """Many checkpoints do not mark theirs as special. Other added tokens are words or spaces."""
    is_markup = re.fullmatch(r"[<\[].+[>\]]", token.content) is not None
    has_bars = token.content[1:2] in ("|", "\uff5c")
    return token.special or (is_markup and (has_bars or token.content in template))


def _is_tag(spelling: str) -> bool:
    return re.fullmatch(r"</?\w+>", spelling) is not None


def _renamed(token: Any, names: Mapping[str, str]) -> AddedToken:
    strips = {"lstrip": token.lstrip, "rstrip": token.rstrip}
    if token.content in names:  # It must match wherever it stands, or its name would be text.
        return AddedToken(names[token.content], **strips, normalized=False)
    kept = {"single_word": token.single_word, "normalized": token.normalized}
    return AddedToken(token.content, **strips, **kept)


def _any_of(texts: Collection[str]) -> str:
    """A pattern for the longest of them. As a tree, so that hundreds cost no more than one."""
    branches = [re.escape(first) + _any_of(rests) for first, rests in _by_first(texts).items()]
    if "" in texts:
        branches.append("")
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"


def _starts_of(spellings: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of each, so that overlapping ones are all found."""
    groups = _by_first(spellings).items()
    branches = [f"{re.escape(first)}(?=(?i:{_any_of(rests)}))" for first, rests in groups]
    return re.compile("|".join(branches) or "(?!)")  # in any case, which a template may change


def _by_first(texts: Collection[str]) -> dict[str, list[str]]:
    rests: dict[str, list[str]] = {}
    for text in filter(None, texts):
        rests.setdefault(text[0], []).append(text[1:])
    return rests
