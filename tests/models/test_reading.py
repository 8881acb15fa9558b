"""What a voice is given to say. espeak reads the digits that are left: "19 84" is a year."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paths import ROOT
from stagemesh_services.media.sentences import MAX_PIECE_CHARS, Splitter, forced_cut
from stagemesh_services.models.piper.reading import speakable

LINES = (ROOT / "tests/data/reading.txt").read_text(encoding="utf-8").splitlines()
CASES = [[side.strip() for side in line.split("  ==>")] for line in LINES if "  ==>" in line]
THINGS = [
    "$2.5 million",
    "$10 - $20",
    "USD 40",
    "Jan. 5, 2024",
    "Tue, Mar. 5",
    "5 May 2020",
    "3 p.m. EST",
    "1 1/2 cups",
    "540 sq. ft. wide",
    "No. 5",
    "level >= 90",
    "(555) 123-4567",
    "Henry VIII",
    "Main St.",
    "https://a.com/x,y?z=1",
    "[this one, or that. See](https://a.com)",
    "`a, b = c`",
]


def cut(text, first_words, size):
    splitter = Splitter(first_words)
    tokens = (text[at : at + size] for at in range(0, len(text), size))
    return [piece for token in tokens for piece in splitter.feed(token)] + [splitter.flush()]


def words(text):
    return re.findall(r"[^\s,.]+", text)


@pytest.mark.parametrize(("text", "said"), CASES, ids=range(len(CASES)))
def test_english(text, said):
    assert speakable(text) == said


@pytest.mark.parametrize(("text", "said"), CASES, ids=range(len(CASES)))
def test_streamed_text_is_said_as_the_whole_is(text, said):
    for first_words in range(9):
        pieces = cut(text, first_words, 1)
        assert pieces == cut(text, first_words, len(text))
        spoken = [speakable(piece, starts_line=not at) for at, piece in enumerate(pieces)]
        assert words(" ".join(spoken)) == words(said), pieces


@pytest.mark.parametrize("thing", THINGS)
def test_no_kind_of_cut_falls_inside_a_thing(thing):
    text = f"so we went on and on to {thing} and then on and on"
    start = text.index(thing)
    inside = range(start + 1, start + len(thing))
    for length in range(start, len(text)):
        assert forced_cut(text[:length]) not in inside
        splitter = Splitter()
        assert not list(splitter.feed(text[:length]))
        assert len(splitter.cut_short()) not in inside
    for padding in range(MAX_PIECE_CHARS - len(text), MAX_PIECE_CHARS - start, 3):
        pieces = cut(("and so " * 60)[-padding:] + text, 0, MAX_PIECE_CHARS)
        assert any(thing in piece for piece in pieces)


def test_a_piece_waits_for_no_more_than_the_next_token():
    assert list(Splitter(3).feed("It is a very")) == ["It is a"]
    assert list(Splitter().feed("Yes. ")) == ["Yes."]
    assert list(Splitter().feed("No. It")) == ["No."]


def test_a_bracket_that_never_closes_does_not_hold_the_rest():
    assert (
        cut("In [0, 1) it is so. " + "It goes on and on. " * 30, 0, 4)[1] == " It goes on and on."
    )


def test_a_dash_begins_an_item_only_at_the_start_of_a_line():
    assert speakable("> x is best") == "x is best"
    assert speakable("> x is best", starts_line=False) == "greater than x is best"


@pytest.mark.parametrize(
    ("locale", "text", "said"),
    [
        ("en_GB", "On 3/4/2024", "On April 3rd, 20 24"),
        ("en-us", "On 3/4/2024", "On March 4th, 20 24"),
        ("de_DE", "## **Preis:** 1.000,50 € am 3.4.2024 😀", "Preis: 1.000,50 € am 3.4.2024"),
        ("de_DE", "Dr. Lang zahlt $40 für 5 km, No. 5", "Dr. Lang zahlt 40 $ für 5 km, No. 5"),
        ("de_DE", "x >= 3, y < 5 - 1 in C#", "x ≥ 3, y kleiner als 5 - 1 in C#"),
        ("es_ES", "- Ver [la guía](https://a.es) en 1990", "Ver la guía en 1990"),
        ("zh_CN", "**你好**\uff0c3个", "你好\uff0c3个"),
        ("fa_IR", "می\u200cروم", "می\u200cروم"),
    ],
)
def test_other_voices(locale, text, said):
    assert speakable(text, locale) == said


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from(
            [*"$-/:.,^*#<>[]()|`\\%°½²'\"\n\0 10٣", "20", "1990", "May", "km", "pm", "IV"]
        )
        | st.characters(),
        max_size=30,
    )
)
def test_any_text_keeps_its_words_and_gives_espeak_no_commands(parts):
    said = speakable("alpha " + "".join(parts) + "\n\nomega")
    assert said.startswith("alpha") and said.endswith("omega")
    assert not re.search(r"[\[\]<>\x00-\x1f]", said)
