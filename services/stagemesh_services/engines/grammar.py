"""Grammars for both engines: llguidance says which tokens may come next in each answer."""

from __future__ import annotations

import re
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from stagemesh.errors import MeshError, invalid

_MOST_GRAMMARS = 64
_MOST_IDLE = 256
# A compiled grammar remembers every state that it has been in, so it is not kept for ever.
_MOST_USES = 64
_LONGEST_REASON = 400
_TRIAL = [sys.executable, "-P", str(Path(__file__).with_name("grammar_trial.py"))]
_TOO_LARGE = "it is too large or too deeply nested; a bound such as maxItems may be too high"


@dataclass
class _Known:
    """A grammar that compiles, the parameter that it came from, and its compilations at rest."""

    param: str
    idle: list[tuple[Any, int]] = field(default_factory=list)


class Grammars:
    """Compiles Lark grammars for one tokenizer, and keeps them. Any thread may call it.

    llguidance's copies of a compiled grammar share one lexer, behind one lock: they would take
    turns, and all fail when one does. So a compilation serves one answer at a time.
    """

    def __init__(self, load_tokenizer: Callable[[], Any], end_ids: Collection[int]) -> None:
        self._load_tokenizer = load_tokenizer
        self._end_ids = sorted(end_ids)
        # Why the engine can enforce none, if it cannot.
        self.obstacle = ""
        self._tokenizer: Any = None
        # The least recently used first.
        self._known: dict[str, _Known] = {}
        self._lock, self._start_lock = threading.Lock(), threading.Lock()

    def check(self, grammar: str, param: str = "") -> None:
        """Raises unless all of `grammar` will be enforced. It blocks."""
        if grammar not in self._known:
            self._keep(grammar, param, self._compile(grammar, param), 0)
        elif param and (known := self._known.get(grammar)):
            known.param = param

    def matcher(self, grammar: str) -> Matcher:
        """One for a new answer. It blocks."""
        with self._lock:
            known = self._known.get(grammar) or _Known("")
            compiled, uses = known.idle.pop() if known.idle else (None, 0)
        return Matcher(self, grammar, compiled or self._compile(grammar, known.param), uses)

    def failure(self, grammar: str, reason: str) -> MeshError:
        """How an answer ends when its grammar fails part of the way."""
        return _refusal(self._known.get(grammar, _Known("")).param, reason)

    @property
    def words(self) -> int:
        """The length of a mask. Bit `id % 32` of word `id // 32` is set if the id is allowed."""
        return -(-self._tokenizer.vocab_size // 32)

    def fill(self, matchers: Sequence[Matcher], masks: np.ndarray) -> None:
        """Writes each matcher's next mask to its row, in parallel. One that fails gets `error`."""
        from llguidance.numpy import fill_next_token_bitmask_par

        for matcher in matchers:
            matcher.catch_up()  # Waking the threads would take longer than this does.
        rows = [(matcher.state, row) for row, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(self._executor, rows, masks)
        for row, matcher in enumerate(matchers):
            if matcher.state.is_error():
                self._after_error(matcher, masks[row : row + 1])
            elif self._plain_ends and not matcher.state.is_accepting():
                for token in self._plain_ends:  # As text, it would still end the answer.
                    masks[row].view(np.uint8)[token // 8] &= 0xFF ^ 1 << token % 8

    def _after_error(self, matcher: Matcher, mask: np.ndarray) -> None:
        if matcher.uses:  # Earlier answers may have used up its limits.
            matcher.restart(self._compile(matcher.grammar, ""), 0)
            self.fill([matcher], mask)
        else:
            matcher.error = _reason(matcher.state.get_error())

    def _compile(self, grammar: str, param: str) -> Any:
        self._start(param)
        from llguidance import LLMatcher, LLParserLimits

        if grammar not in self._known:
            _try_apart(grammar, param)
        limits = LLParserLimits(verbose_errors=False)
        compiled = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        compiled.compute_bitmask()  # Some faults show only now.
        # It warns of what it leaves out.
        for fault in filter(None, (compiled.get_error(), *compiled.get_grammar_warnings())):
            raise _refusal(param, _reason(fault))
        return compiled

    def _start(self, param: str) -> None:
        if self.obstacle:
            raise _refusal(param, self.obstacle)
        with self._start_lock:
            if self._tokenizer is not None:
                return
            from llguidance import LLExecutor
            from llguidance.hf import from_tokenizer

            given = self._load_tokenizer()
            if not (ends := [token for token in self._end_ids if token < len(given)]):
                raise _refusal(param, "this model has no end token")
            try:
                made = from_tokenizer(given, eos_token=ends)
            except ValueError as error:
                raise _refusal(param, "this model's tokenizer cannot spell every byte") from error
            self._plain_ends = [token for token in ends if not made.is_special_token(token)]
            self._executor, self._tokenizer = LLExecutor(), made

    def _keep(self, grammar: str, param: str, compiled: Any, uses: int) -> None:
        with self._lock:
            known = self._known[grammar] = self._known.pop(grammar, _Known(param))
            if uses < _MOST_USES:
                known.idle.append((compiled, uses))
            if len(self._known) > _MOST_GRAMMARS:
                del self._known[next(iter(self._known))]
            if sum(len(each.idle) for each in self._known.values()) > _MOST_IDLE:
                next(each for each in self._known.values() if each.idle).idle.pop(0)


class Matcher:
    """One answer's place in its grammar. Its engine adds to `tokens`, and `fill` catches up."""

    def __init__(self, grammars: Grammars, grammar: str, compiled: Any, uses: int) -> None:
        self._grammars, self.grammar = grammars, grammar
        self.tokens: list[int] = []
        # Why it cannot go on. llguidance's own mask would then end the answer as if it were whole.
        self.error = ""
        self.restart(compiled, uses)

    def restart(self, compiled: Any, uses: int) -> None:
        self._compiled, self.uses = compiled, uses
        self.state, self.consumed = compiled.deep_copy(), 0

    def forced(self) -> list[int]:
        """The next tokens, as far as each is the only one that its mask would allow."""
        self.catch_up()
        return self.state.compute_ff_tokens()

    def catch_up(self) -> None:
        if new := self.tokens[self.consumed :]:
            self.state.consume_tokens(new)
            self.consumed += len(new)

    def close(self) -> None:
        """Leaves the compilation for another answer."""
        if not self.error:
            self._grammars._keep(self.grammar, "", self._compiled, self.uses + 1)


def _try_apart(grammar: str, param: str) -> None:
    try:
        text = grammar.encode()
    except UnicodeEncodeError:
        raise _refusal(param, "it holds half of a character") from None
    if subprocess.run(_TRIAL, input=text, capture_output=True, check=False).returncode:
        raise _refusal(param, _TOO_LARGE)


def _refusal(param: str, reason: str) -> MeshError:
    subject = f"parameter '{param}'" if param else "the grammar"
    return invalid(f"{subject} cannot be enforced: {reason}", param)


def _reason(error: str) -> str:
    """llguidance's words, without its excerpts of a grammar that the client has never seen."""
    if error.startswith("panic"):
        return _TOO_LARGE
    if error.startswith("NoExtension"):
        return "no text can complete it"
    error = re.split(r"\n\s*\d+ \| |<state>|<non-verbose/>|<backtrace>", error)[0]
    error = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error)
    return " ".join(error.split())[:_LONGEST_REASON]
