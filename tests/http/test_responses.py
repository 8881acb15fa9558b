"""/v1/responses through the official client, on plain stages."""

import json

import openai
import pytest

from http_kit import omni_fixtures, openai_client, post, posted
from session_kit import on_fake_clock
from stagemesh_coordinator.http.openai.responses.store import Store
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.memory import Memory

running, mesh = omni_fixtures()
TOOLS = [{"type": "function", "name": "weather", "parameters": {"type": "object"}}]


@pytest.fixture
def responses(mesh):
    with openai_client(mesh) as client:
        yield client.responses


def seen(responses, input, **options):
    return json.loads(responses.create(model="test", input=input, **options).output_text)


def result(call_id, output="sun"):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


@pytest.mark.parametrize(
    ("limit", "text", "status"), [(9, "a é c ", "completed"), (2, "a é ", "incomplete")]
)
def test_whole_and_streamed(responses, limit, text, status):
    options = {"model": "test", "input": "a é c", "max_output_tokens": limit}
    whole, events = responses.create(**options), list(responses.create(**options, stream=True))
    for response in (whole, events[-1].response):
        assert (response.output_text, response.status) == (text, status)
        assert bool(response.incomplete_details) == (status == "incomplete")
        assert (response.usage.input_tokens, response.usage.output_tokens) == (5, len(text) // 2)
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert [each.type.removeprefix("response.") for each in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *["output_text.delta"] * (len(text) // 2),
        *("output_text.done", "content_part.done", "output_item.done", status),
    ]
    assert (events[0].response.output, events[2].item.content, events[3].part.text) == ([], [], "")
    assert "".join(each.delta for each in events[4:-4]) == events[-4].text == text


def test_each_event_is_named_by_its_type(mesh):
    with posted(mesh, "/v1/responses", {"input": "a", "stream": True}) as link:
        for event in link.getresponse().read().decode().strip().split("\n\n"):
            name, data = event.split("\n")
            assert name == "event: " + json.loads(data.removeprefix("data: "))["type"]


def test_reasoning_and_calls_come_back_by_value_by_reference_and_by_id(responses):
    with responses.stream(model="test", input="a", tools=TOOLS, instructions="Old.") as stream:
        first = stream.get_final_response()
    reasoning, *calls = first.output
    assert reasoning.content[0].text == "Let me look."
    assert [(each.call_id, each.arguments) for each in calls] == [
        (f"call_{n}", f'{{"days": {n}}}') for n in (1, 2)
    ]
    results = [result("call_1"), result("call_2", [{"type": "input_text", "text": "rain"}])]
    asked = {"role": "user", "content": "a"}
    references = [{"type": "item_reference", "id": each.id} for each in first.output]
    got = seen(responses, results, previous_response_id=first.id, instructions="New.")["messages"]
    for earlier in (responses.retrieve(first.id).output, references):
        assert seen(responses, [asked, *earlier, *results], instructions="New.")["messages"] == got
    assert [each["content"] for each in got] == ["New.", "a", "", "sun", "rain"]
    assert got[2]["reasoning_content"] == "Let me look."
    assert [call["function"]["arguments"] for call in got[2]["tool_calls"]] == [
        each.arguments for each in calls
    ]


def test_a_chain_holds_every_turn_until_a_link_is_gone(responses):
    first = responses.create(model="test", input="a")
    second = responses.create(model="test", input="b", previous_response_id=first.id)
    got = seen(responses, "report", previous_response_id=second.id)
    assert [each["content"] for each in got["messages"]] == ["a", "a ", "b", "b "]
    responses.delete(first.id)
    unstored = responses.create(model="test", input="c", store=False)
    for id in (second.id, unstored.id):
        with pytest.raises(openai.NotFoundError, match="unknown or has expired") as caught:
            responses.create(model="test", input="d", previous_response_id=id)
        assert caught.value.param == "previous_response_id"


@on_fake_clock
async def test_the_store_is_bounded():
    store = Store(Memory(60, 2500))
    for id in ("resp_a", "resp_b", "resp_c"):
        await store.put({"id": id, "output": [], "previous_response_id": None}, ["x" * 1000])
    assert store.history("resp_b") == ["x" * 1000]
    with pytest.raises(ApiError, match="has expired"):
        store.history("resp_a")


def test_settings_reach_the_stage_in_a_chats_words(responses):
    picture = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "auto"}
    got = seen(
        responses,
        [{"role": "user", "content": [{"type": "input_text", "text": "what"}, picture]}],
        tools=TOOLS,
        reasoning={"effort": "none"},
        text={"verbosity": "low"},
        include=["reasoning.encrypted_content"],
        temperature=0,
    )
    tool = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
    params = {"max_tokens": 1000, "temperature": 0, "tools": [tool], "enable_thinking": False}
    assert got == {"text": "what", "messages": [], "images": [["image/png", 3]], "params": params}


def test_a_failure_later_never_looks_like_an_end(responses, mesh):
    with pytest.raises(openai.APIError, match="as asked"):
        list(responses.create(model="test", input="a INTERNAL", stream=True))
    with posted(mesh, "/v1/responses", {"input": "a INTERNAL", "stream": True}) as link:
        last = json.loads(link.getresponse().read().rpartition(b"data: ")[2])
    assert (last["type"], last["response"]["status"]) == ("response.failed", "failed")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [result("nobody")]}, "input[0].call_id"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0].type",
        ),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "mcp"}}, "tool_choice.type"),
        ({"text": {"format": {"type": "json_object"}}}, "text.format"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"conversation": "conv_1"}, "conversation"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(mesh, fields, param):
    status, body = post(mesh, "/v1/responses", {"input": "a"} | fields)
    assert (status, body["error"]["param"]) == (400, param)
    assert f"'{param}'" in body["error"]["message"]
