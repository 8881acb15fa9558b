"""Pictures and recordings in any turn of a chat, and how each kind of stage gets them."""

import contextlib
import json

import openai
import pytest

import stagemesh
from http_kit import openai_client, picture, recording, user
from meshes import write_pipeline

HEAR = {"uses": "http_stages:hear", "output": "text"}
TO_HEAR = {"from": "input", "to": "hear", "only": ["audio"]}
ANSWERED = {"role": "assistant", "content": "So."}
FIRST = user("a", "b", picture(b"1"), "", "c", recording(b"two"), picture(b"3"))


@contextlib.contextmanager
def asking(folder, uses, edges=(), **others):
    stages = {**others, "answer": {"uses": f"http_stages:{uses}", "output": "text"}}
    with stagemesh.launch(write_pipeline(folder, stages, edges)) as mesh:
        create = openai_client(mesh).chat.completions.create
        yield lambda *turns: json.loads(
            create(model="test", messages=turns).choices[0].message.content
        )


def test_a_stage_that_reads_parts_gets_them_in_order_in_every_turn(tmp_path):
    # The transcriber is beside the answer's way, so it has no say.
    with asking(tmp_path, "sees_and_hears", [TO_HEAR], hear=HEAR) as ask:
        first = ["a\nb", "<image 1>", "c", "<audio two>", "<image 3>"]
        assert ask(FIRST) == [first]
        assert ask(FIRST, ANSWERED, user("d")) == [first, ["So."], "d"]
        assert ask(FIRST, ANSWERED, user(recording(b"e"))) == [first, ["So."], ["<audio e>"]]


def test_a_kind_that_it_does_not_read_is_a_chunk_or_is_refused(tmp_path):
    with asking(tmp_path, "sees") as ask:
        assert ask(FIRST) == [["a\nb", "<image 1>", "c", "<image 3>"], "<audio two>"]
        with pytest.raises(openai.BadRequestError, match="reads no audio from earlier") as caught:
            ask(FIRST, ANSWERED, user("d"))
        assert caught.value.param == "messages[0].content[5]"


def test_a_transcriber_on_the_way_still_gets_the_recordings(tmp_path):
    edges = [
        TO_HEAR,
        {"from": "input", "to": "answer", "only": ["text", "messages"]},
        "hear answer",
    ]
    with asking(tmp_path, "sees_and_hears", edges, hear=HEAR) as ask:
        first = ["a\nb", "<image 1>", "c\ntwo", "<image 3>"]
        assert ask(FIRST, ANSWERED, user(recording(b"e"))) == [first, ["So."], "e"]


def test_the_stage_that_gets_the_messages_decides_and_not_the_one_that_answers(tmp_path):
    with asking(tmp_path, "sees", ["first answer"], first={}) as ask:
        assert ask(user("a", picture(b"1"))) == ["<image 1>", "a"]


def test_a_transform_before_the_stage_still_gets_the_pictures_as_chunks(tmp_path):
    edge = {"from": "input", "to": "answer", "receive": "stages:gate"}
    with asking(tmp_path, "sees", [edge]) as ask:
        assert ask(user("a", picture(b"1"))) == ["<image 1>", "a"]


def test_a_stage_that_reads_only_text_does_not_answer_about_an_earlier_picture(tmp_path):
    with asking(tmp_path, "reads") as ask, pytest.raises(openai.BadRequestError, match="no image"):
        ask(user("a", picture(b"1")), ANSWERED, user("And its colour?"))
