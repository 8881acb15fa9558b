"""Conversations of every shape reach templates of every strictness, whole and in order."""

import pytest

import tiny
import tool_kit
from stagemesh import Chunk, Conversation, Image, MeshError
from stagemesh_services.kit import render, run_stage

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
SHAPES = [
    "s",
    "ss",
    "a",
    "sa",
    "sau",
    "uu",
    "uaau",
    "susu",
    "sua",
    "suas",
    "uct",
    "sucCttu",
    "ssuCtt",
]
PENDING = {"role": "assistant", "content": "", "pending": True}
TEMPLATES = ["GEMMA", "MISTRAL", "LLAMA", "HERMES"]


def conversation(shape):
    """A letter for each message. "c" makes one call and "C" two."""
    messages = []
    for at, letter in enumerate(shape):
        if letter in ROLES:
            messages.append({"role": ROLES[letter], "content": f"word{at}"})
        else:
            made = [
                {"name": f"word{at}", "arguments": {"n": n}} for n in range(1 + letter.isupper())
            ]
            messages.append({"role": "assistant", "content": "", "tool_calls": made})
    return messages


def written(template, messages):
    tokenizer = tiny.byte_tokenizer(template)
    return tokenizer.decode(render(tokenizer, messages, 4096))


@pytest.mark.parametrize(
    "template",
    [*(getattr(tool_kit, n) for n in TEMPLATES), tiny.CHAT_TEMPLATE, None],
    ids=[*TEMPLATES, "plain", "none"],
)
def test_no_message_is_refused_or_lost(template):
    for shape in SHAPES:
        text = written(template, conversation(shape))
        for at, letter in enumerate(shape):
            assert text.count(f"word{at}") == (2 if letter == "C" else 1), (shape, text)


@pytest.mark.parametrize("shape", [each for each in SHAPES if "t" not in each])
def test_a_template_that_takes_the_messages_gets_them_as_they_are(shape):
    tokenizer, messages = tiny.byte_tokenizer(), conversation(shape)
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert written(tiny.CHAT_TEMPLATE, messages) == expected


@pytest.mark.parametrize(
    ("shape", "turns"),
    [
        ("ss", ["user\nword0\n\nword1"]),
        ("sau", ["user\nword0", "assistant\nword1", "user\nword2"]),
        ("uasu", ["user\nword0", "assistant\nword1", "user\nword2\n\nword3"]),
        (
            "uct",
            [
                "user\nword0",
                'assistant\n<tool_call>\n{"name": "word1", "arguments": {"n": 0}}\n</tool_call>',
                "user\nResult of the call:\nword2\nTell me the answer in words.",
            ],
        ),
    ],
)
def test_a_strict_template_gets_turns_that_alternate(shape, turns):
    expected = "".join(f"<start>{turn}<end>" for turn in turns) + "<start>assistant\n"
    assert written(tool_kit.GEMMA, conversation(shape)) == expected


def test_joined_messages_keep_their_pictures_in_place():
    template = tool_kit.GEMMA.replace(
        "{{ m.content }}", "{% for p in m.content %}{{ p.text or '<pad>' }}{% endfor %}"
    )
    tokenizer, picture = tiny.byte_tokenizer(template), Image(b"png")
    messages = conversation("suu")
    messages[1]["parts"] = ["word1", picture]
    pieces = render(tokenizer, messages, 512, marks={tokenizer.pad_token_id: Image})
    at = pieces.index(picture)
    assert tokenizer.decode(pieces[:at]) == "<start>user\nword0\n\nword1"
    assert tokenizer.decode(pieces[at + 1 :]).startswith("\n\nword2<end>")


def test_a_templates_own_fault_is_told_in_our_words():
    with pytest.raises(MeshError, match=r"cannot read one of them$") as caught:
        written("{{ messages[0].content + 1 }}", conversation("u"))
    assert caught.value.param == "messages"


def test_messages_with_no_question_are_answered_only_in_place_of_a_pending_one():
    async def stage(request):
        async for turn in Conversation(request, 100):
            yield turn.said(Chunk(text="".join(each["role"][0] for each in turn.messages)))

    def seen(*chunks):
        return [chunk.text for chunk in run_stage(stage, chunks) if chunk.text]

    greeting = Chunk(messages=[*conversation("ss"), PENDING], segment_end=True)
    assert seen(Chunk(messages=conversation("ss"))) == []
    assert seen(greeting, Chunk(text="Hi")) == ["ss", "ssau"]
    assert seen(Chunk(messages=[*conversation("ua"), PENDING])) == ["ua"]
    with pytest.raises(MeshError, match="no message before the pending one"):
        seen(Chunk(messages=[PENDING]))
