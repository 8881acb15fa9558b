"""What real clients put in a chat besides the question, and how they spell it."""

import base64
import json

import pytest

from http_kit import omni_fixtures, post, user

running, mesh = omni_fixtures()
CHAT = "/v1/chat/completions"
DEFAULTS = {"max_tokens": 1000, "temperature": 1.0, "tools": [], "enable_thinking": True}


def seen(mesh, *messages, **fields):
    status, body = post(mesh, CHAT, {"messages": messages or [user("report")], **fields})
    assert status == 200, body
    return json.loads(body["choices"][0]["message"]["content"])


@pytest.mark.parametrize(
    "fields",
    [
        {"user": "me", "metadata": {"a": "b"}, "store": True, "service_tier": "flex"},
        {"seed": None, "stop": None, "tools": None, "audio": None, "stream_options": None},
        {"n": 1.0, "top_p": "1", "logprobs": 0, "logit_bias": [], "stop": "", "top_k": -1},
        {"max_tokens": -1, "stream": "False", "stream_options": [], "tools": {}},
        {"tool_choice": "none", "parallel_tool_calls": False, "function_call": "none"},
        {"response_format": {"type": "text", "json_schema": None}, "chat_template_kwargs": {}},
        {"keep_alive": "5m", "provider": {"order": ["a"]}, "cache_prompt": True, "min_p": 0.0},
        {"verbosity": "low", "prediction": {"type": "content", "content": "a"}},
    ],
)
def test_what_cannot_change_the_result_is_accepted(mesh, fields):
    assert seen(mesh, **fields)["params"] == DEFAULTS


@pytest.mark.parametrize(
    ("fields", "params"),
    [
        ({"max_tokens": 1e2, "temperature": "0.5"}, {"max_tokens": 100, "temperature": 0.5}),
        ({"max_tokens": "7", "enable_thinking": 0}, {"max_tokens": 7, "enable_thinking": False}),
        ({"max_tokens": 5, "max_completion_tokens": 6.0}, {"max_tokens": 6}),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
        ({"reasoning_effort": "minimal"}, {"enable_thinking": False}),
    ],
)
def test_values_are_read_as_they_are_spelt(mesh, fields, params):
    assert seen(mesh, **fields)["params"] == DEFAULTS | params


def test_a_schema_keeps_its_order_and_its_nulls(mesh):
    schema = {"z": {"default": None, "maximum": 2**64}, "a": {}}
    function = {"name": "f", "strict": None, "parameters": schema}
    (tool,) = seen(mesh, tools=[{"type": "function", "function": function}])["params"]["tools"]
    assert json.dumps(tool["function"]) == (
        '{"name": "f", "parameters": '
        '{"z": {"default": null, "maximum": 1.8446744073709552e+19}, "a": {}}}'
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_half_a_character_is_replaced_and_whole_ones_are_kept(mesh, encoding):
    body = r'{"messages": [{"role": "user", "content": "report é \ud83d\ude00 \\ud83d \ud83d"}]}'
    _, answer = post(mesh, CHAT, body.encode(encoding))
    got = json.loads(answer["choices"][0]["message"]["content"])
    assert got["text"] == "report é 😀 \\ud83d \ufffd"


@pytest.mark.parametrize("role", ["system", "developer", "assistant"])
def test_a_conversation_that_ends_without_a_question_asks_for_an_answer(mesh, role):
    messages = seen(mesh, {"role": role, "content": "Hello.", "pending": True})["messages"]
    assert messages == [
        {"role": role.replace("developer", "system"), "content": "Hello."},
        {"role": "assistant", "content": "", "pending": True},
    ]


def test_parts_in_their_other_spellings(mesh):
    data = base64.urlsafe_b64encode(b"\xfb\xff" * 50).decode().rstrip("=")
    picture = {"type": "image_url", "image_url": f"data:image/gif;base64,{data[:9]}\n{data[9:]}"}
    url = "data:audio/webm;codecs=opus,vp8;base64," + base64.b64encode(b"two").decode()
    sound = {"type": "audio_url", "audio_url": {"url": url}}
    refusal = {"role": "assistant", "content": None, "refusal": "No."}
    got = seen(mesh, refusal, {"role": "user", "content": ["one", sound, picture]})
    assert (got["text"], got["images"]) == ("one\ntwo", [["image/gif", 100]])
    assert got["messages"] == [{"role": "assistant", "content": "No."}]


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ('{\n"a": }', "see line 2, column 6"),
        (b'{"a": "\xe9"}', "it is not UTF-8 at byte 7"),
        ('{"a": ' + "1" * 5000 + "}", "it has too long a number"),
    ],
    ids=["syntax", "bytes", "number"],
)
def test_a_broken_body_is_told_in_our_words(mesh, body, why):
    status, answer = post(mesh, CHAT, body)
    assert (status, answer["error"]["message"]) == (400, f"the body cannot be read as JSON: {why}")
