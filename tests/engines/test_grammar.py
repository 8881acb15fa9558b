"""What is refused before an answer starts, and what is kept between answers."""

import asyncio
import json

import numpy as np
import pytest

import tiny
from stagemesh import MeshError
from stagemesh_services.engines import grammar
from stagemesh_services.engines.grammar import Grammars
from stagemesh_services.engines.interface import Sampling
from stagemesh_services.engines.torch.job import Job, Sequence
from stagemesh_services.engines.torch.prefix_cache import PrefixCache
from stagemesh_services.engines.torch.scheduler import Scheduler

TOKENIZER = tiny.byte_tokenizer()


def schema(value):
    return f"start: %json {json.dumps(value)}"


def chain(length):
    links = {str(n): {"type": "object", "allOf": [{"$ref": f"#/$defs/{n + 1}"}]} for n in length}
    return schema({"$ref": "#/$defs/0", "$defs": links | {str(len(length)): {}}})


def next_tokens(grammars, matcher):
    masks = np.empty((1, grammars.words), np.int32)
    grammars.fill([matcher], masks)
    return np.unpackbits(masks.view(np.uint8), bitorder="little").nonzero()[0].tolist()


@pytest.fixture
def grammars():
    return Grammars(lambda: TOKENIZER, [tiny.EOS])


REFUSED = {
    "uniqueItems": schema({"type": "array", "uniqueItems": True}),
    "Unknown format: zip": schema({"format": "zip", "x-guidance": {"lenient": True}}),
    "minimum (5) is greater": schema({"type": "integer", "minimum": 5, "maximum": 1}),
    "no text can complete it": schema({"$ref": "#"}),
    "look-around": "start: /(?=a)b/",
    "half of a character": 'start: "\ud83d"',
    # In the stage's own process, one would take all memory and the other overflow the stack.
    "maxItems may be too high": schema({"type": "array", "maxItems": 2**31 - 1}),
    "too deeply nested": chain(range(5000)),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_would_not_be_enforced_is_refused(grammars, words):
    with pytest.raises(MeshError) as caught:
        grammars.check(REFUSED[words], "response_format")
    message = caught.value.message
    assert message.startswith("parameter 'response_format' cannot be enforced: ")
    assert words in message and "%json" not in message and caught.value.param == "response_format"


def test_a_model_without_an_end_token_takes_no_grammar():
    with pytest.raises(MeshError, match="no end token"):
        Grammars(lambda: TOKENIZER, []).check('start: "a"', "regex")


def test_a_compilation_serves_one_answer_at_a_time_and_then_the_next(grammars, monkeypatch):
    text, compiled, compile_one = 'start: "ab"', [], grammars._compile
    monkeypatch.setattr(grammars, "_compile", lambda *a: compiled.append(a) or compile_one(*a))
    grammars.check(text, "regex")
    first, second = grammars.matcher(text), grammars.matcher(text)
    first.tokens += TOKENIZER.encode("ab")
    assert (next_tokens(grammars, first), len(compiled)) == ([tiny.EOS], 2)
    first.close()
    for matcher in (second, grammars.matcher(text)):
        assert next_tokens(grammars, matcher) == TOKENIZER.encode("a")
    assert len(compiled) == 2


def test_an_answer_does_not_fail_for_the_limits_that_an_earlier_one_used_up(grammars):
    text = "start: /xa{99999999}|y[0-9]{3}/"
    grammars.check(text)
    earlier = grammars.matcher(text)
    earlier.tokens += TOKENIZER.encode("x")
    next_tokens(grammars, earlier)
    earlier.close()  # Cancelled, one step before its error would show.
    later = grammars.matcher(text)
    assert later.uses == 1
    later.tokens += TOKENIZER.encode("y1")
    assert TOKENIZER.decode(next_tokens(grammars, later)) == "0123456789"
    assert (later.error, later.uses) == ("", 0)


def test_what_is_kept_is_bounded(grammars, monkeypatch):
    monkeypatch.setattr(grammar, "_MOST_GRAMMARS", 2)
    monkeypatch.setattr(grammar, "_MOST_IDLE", 3)
    texts = [f'start: "{letter}"' for letter in "abc"]
    for text in texts:
        grammars.check(text)
        for matcher in [grammars.matcher(text) for _ in range(2)]:
            matcher.close()
    kept = {text: len(known.idle) for text, known in grammars._known.items()}
    assert kept == {texts[1]: 1, texts[2]: 2}


def test_forced_tokens_take_only_the_rows_that_a_prompt_leaves(grammars):
    async def main():
        scheduler = Scheduler(PrefixCache(64, None), max_batch_size=5, prefill_tokens=16)
        *answers, long = (Job(Sequence(), [5] * size, Sampling(9), None) for size in (9, 9, 20))
        for job in (*answers, long):
            scheduler.add(job)
        for job in answers:
            job.matcher, job.written, job.sequence.cached = grammars.matcher('start: "a"'), 8, 1
        beside = [count for _, count in scheduler.schedule()]
        scheduler.remove(long)
        return beside, [count for _, count in scheduler.schedule()]

    assert asyncio.run(main()) == ([4, 1, 16], [8, 8])
