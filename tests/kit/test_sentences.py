import itertools
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagemesh import Chunk
from stagemesh_services.media.sentences import MAX_PIECE_CHARS, Splitter, sentences
from voice_kit import run


@pytest.fixture(autouse=True, scope="module")
def stopped_clock():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stagemesh_services.media.sentences.monotonic", lambda: 0.0)
        yield


def pieces(texts, **params):
    return [chunk.text for chunk in run(sentences, [Chunk(text=text) for text in texts], **params)]


@pytest.mark.parametrize(
    "marked",
    [
        "Paris",
        "Yes.",
        "Well,| it is blue, mostly.| Red, at dusk!| Why?| Dust.",
        "One two three four five six seven eight| nine ten, eleven.| Twelve.",
        "Pi is 3.14 or so.| That is 1,000,000 times more.| It is 42.| Yes.",
        "About 1,000 at 10:30,| they say.",
        "Ask Dr. Smith.| Try fruit, e.g. apples, in the U.S. today.| J. K. Rowling did.",
        "So am I.| It is 20\u00b0C.| See example.com now.",
        "Steps:|\n\n1. Boil water.|\n2. Add tea\n|**3. Wait**\n|10. Drink.",
        "1. Boil water.| 2. Add tea.",
        'Fine.| He said "stop."| **Then he left.**| Wait...| What?!| No.',
        "\n\n---\nHello.|\n",
        "你好\uff0c|今天很好\uff0c真的。|他说「走吧\uff01」|好",
        "有1\uff0c000个。|好",
    ],
)
def test_cuts_at_the_marks(marked):
    text = marked.replace("|", "")
    assert pieces([text]) == marked.split("|")
    assert pieces(list(text)) == marked.split("|")


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from([*'.,!:; \n"*1aI。\uff0c\u2014」', "Dr", "word ", "x" * 150, "ab " * 60]),
        max_size=40,
    )
)
def test_nothing_is_lost_and_chunking_does_not_matter(parts):
    whole = pieces(["".join(parts)])
    assert "".join(whole) == "".join(parts)
    assert pieces(parts) == whole
    assert all(len(piece) <= MAX_PIECE_CHARS for piece in whole)


@pytest.mark.parametrize(
    ("seconds_a_word", "first_words", "marked"),
    [
        (0.02, 8, "The sea is deep,| wide, and cold in all places we know.| Salty, too."),
        (0.2, 8, "The sea is deep,| wide,| and cold in all| places we know.| Salty, too."),
        (5, 8, "The sea is deep,| wide,| and cold in| all places we| know.| Salty,| too."),
        (5, 0, "The sea is deep, wide, and cold in all places we know.| Salty, too."),
    ],
)
def test_slow_text_is_cut_sooner(monkeypatch, seconds_a_word, first_words, marked):
    clock = itertools.count(0, seconds_a_word)
    monkeypatch.setattr("stagemesh_services.media.sentences.monotonic", clock.__next__)
    words = re.findall(r" ?\S+", marked.replace("|", ""))
    assert pieces(words, first_words=first_words) == marked.split("|")


def test_a_comma_needs_no_further_token():
    assert list(Splitter(8).feed("Well,")) == ["Well,"]


def test_first_words_zero_waits_for_a_sentence():
    assert pieces(["Well, yes. No."], first_words=0) == ["Well, yes.", " No."]


def test_text_without_punctuation_is_cut_between_words():
    cut = pieces(["elephant " * 500])
    assert len(cut) > 10
    assert {word for piece in cut for word in piece.split()} == {"elephant"}


def test_each_turn_is_flushed_and_starts_with_a_clause():
    turns = [
        Chunk(text="Yes, it is", segment_end=True),
        Chunk(segment_end=True),
        Chunk(text="No, never"),
    ]
    assert [(chunk.text, chunk.segment_end) for chunk in run(sentences, turns)] == [
        ("Yes,", False),
        (" it is", True),
        ("", True),
        ("No,", False),
        (" never", True),
    ]


def test_speaking_needs_no_torch():
    code = "import sys, stagemesh_services.models.piper; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
