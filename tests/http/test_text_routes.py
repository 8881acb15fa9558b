"""Choices, logprobs, completions and embeddings on `chat`, against transformers."""

import base64
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import stagemesh
import tiny
from http_kit import openai_client, post, user
from meshes import wait_until_idle

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on completions

MODEL, TOKENIZER = tiny.causal_model(), tiny.byte_tokenizer()
PROMPTS = ["Once upon", "é and more words than the first"]
SCHEMA = {
    "type": "object",
    "properties": {"z": {"enum": ["x", "y"]}, "a": {"type": "boolean"}},
    "required": ["z", "a"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    checkpoint = tiny.causal_checkpoint(
        tmp_path_factory.mktemp("model"), max_position_embeddings=2048
    )
    overrides = ["stages.chat.args.hidden_states=true", "limits.max_requests=3"]
    overrides.append("stages.chat.args.dtype=float32")  # Some CPUs default to bfloat16.
    with stagemesh.launch("chat", model=checkpoint, overrides=overrides, cpu=True) as client:
        yield client


@pytest.fixture
def api(mesh):
    with openai_client(mesh) as client:
        yield client
    wait_until_idle(mesh)


def ids_of(text):
    return TOKENIZER.encode(text)


def continued(prompt, count):
    return TOKENIZER.decode(tiny.greedy(MODEL, ids_of(prompt), count), skip_special_tokens=True)


def test_usage_has_the_tokens_that_came_from_the_cache(api):
    def cached(text, **options):
        made = api.chat.completions.create(
            model="chat", messages=[user(text)], max_tokens=1, **options
        )
        return made.usage.prompt_tokens_details.cached_tokens

    opening = cached("Q" * 40 + "a")  # of the template, if another test has run
    assert opening <= len("?user\n")
    assert cached("Q" * 40 + "b") == len("?user\n") + 40
    assert cached("R" * 400, n=3) <= len("?user\n")  # What the choices share is no hit.
    usage = api.responses.create(model="chat", input="Q" * 40 + "a", max_output_tokens=16).usage
    assert usage.input_tokens_details.cached_tokens == usage.input_tokens - 1


def test_several_choices_whole_and_streamed(api):
    options = {"model": "chat", "messages": [user("a")], "temperature": 1, "max_tokens": 6}
    options |= {"logprobs": True, "top_logprobs": 2}
    alone = [api.chat.completions.create(**options, seed=seed) for seed in (5, 6, 7)]
    whole = api.chat.completions.create(**options, seed=5, n=3)
    texts = [each.choices[0].message.content for each in alone]
    assert [each.message.content for each in whole.choices] == texts and len(set(texts)) == 3
    assert whole.usage.prompt_tokens == alone[0].usage.prompt_tokens
    assert whole.usage.completion_tokens == sum(each.usage.completion_tokens for each in alone)
    usage = {"stream_options": {"include_usage": True}}
    *events, last = api.chat.completions.create(**options, **usage, seed=5, n=3, stream=True)
    assert last.usage == whole.usage
    for choice in whole.choices:
        own = [each.choices[0] for each in events if each.choices[0].index == choice.index]
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        entries = [entry for each in own if each.logprobs for entry in each.logprobs.content]
        assert [each.bytes for each in entries] == [each.bytes for each in choice.logprobs.content]
        written = bytes(byte for each in entries for byte in each.bytes)
        assert written.decode(errors="replace") == choice.message.content
        assert {len(each.top_logprobs) for each in entries} == {2}


def test_completions_continue_each_prompt_as_it_is(api):
    expected = [continued(each, 16) for each in PROMPTS]
    for prompts in (PROMPTS * 3, [ids_of(each) for each in PROMPTS * 3]):
        made = api.completions.create(model="chat", prompt=prompts)
        assert [(each.index, each.text) for each in made.choices] == list(enumerate(expected * 3))
        assert made.usage.prompt_tokens == 3 * sum(len(ids_of(each)) for each in PROMPTS)
    body = {"prompt": PROMPTS, "n": 2, "echo": True, "stream": True}
    texts = [""] * 4
    # The client's own type has no room for the null finish_reason that OpenAI streams too.
    with api.completions.with_streaming_response.create(model="chat", **body) as response:
        *lines, end = filter(None, response.iter_lines())
    for line in lines:
        (choice,) = json.loads(line.removeprefix("data: "))["choices"]
        texts[choice["index"]] += choice["text"]
    assert texts == [PROMPTS[at] + expected[at] for at in (0, 0, 1, 1)] and end == "data: [DONE]"


def test_a_completions_logprobs_are_the_models(api):
    ids = ids_of(PROMPTS[0])
    (choice,) = api.completions.create(model="chat", prompt=ids, max_tokens=4, logprobs=0).choices
    answer = tiny.greedy(MODEL, ids, 4)
    with torch.no_grad():
        expected = MODEL(torch.tensor([ids + answer])).logits[0, len(ids) - 1 : -1].log_softmax(-1)
    logprobs = choice.logprobs
    assert logprobs.token_logprobs == pytest.approx(expected[range(4), answer].tolist(), abs=1e-4)
    assert [list(each) for each in logprobs.top_logprobs] == [[each] for each in logprobs.tokens]


def test_embeddings_are_the_last_tokens_states(api, mesh):
    with torch.no_grad():
        rows = [MODEL.model(torch.tensor([ids_of(p)])).last_hidden_state[0, -1] for p in PROMPTS]
    expected = torch.nn.functional.normalize(torch.stack(rows * 4)).numpy()
    for given in (PROMPTS * 4, [ids_of(each) for each in PROMPTS * 4]):
        made = api.embeddings.create(model="chat", input=given, encoding_format="float")
        np.testing.assert_allclose([each.embedding for each in made.data], expected, atol=1e-5)
        assert made.usage.prompt_tokens == 4 * sum(len(ids_of(each)) for each in PROMPTS)
    body = {"model": "any", "input": PROMPTS[0], "encoding_format": "base64", "dimensions": 64}
    data = base64.b64decode(post(mesh, "/v1/embeddings", body)[1]["data"][0]["embedding"])
    np.testing.assert_allclose(np.frombuffer(data, "<f4"), expected[0], atol=1e-5)


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"guided_regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"guided_json": json.dumps(SCHEMA)}, r'\s*{\s*"z":\s*"[xy]",\s*"a":\s*(true|false)\s*}'),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, '{"z": ".", "a": .*}'),
    ],
)
def test_other_servers_names_for_a_constraint(api, extra, pattern):
    made = api.chat.completions.create(model="chat", messages=[user("a")], extra_body=extra)
    assert re.fullmatch(pattern, made.choices[0].message.content)


@pytest.mark.parametrize("name", ["chat-greeting.json", "chat-half-emoji.json"])
def test_an_odd_conversation_gets_the_models_answer(mesh, name):
    fields = json.loads((Path(__file__).parents[1] / "data/cases" / name).read_text())
    status, body = post(mesh, "/v1/chat/completions", fields | {"stop": ["", None]})
    assert status == 200, body
    said = [m | {"content": m["content"].replace("\ud83d", "\ufffd")} for m in fields["messages"]]
    prompt = TOKENIZER.apply_chat_template(said, add_generation_prompt=True, return_dict=False)
    expected = TOKENIZER.decode(tiny.greedy(MODEL, prompt, 4), skip_special_tokens=True)
    assert body["choices"][0]["message"]["content"] == expected != ""
    assert body["usage"]["prompt_tokens"] == len(prompt)


def test_a_response_keeps_to_its_schema_and_its_named_tool(api):
    format = {"type": "json_schema", "name": "pair", "schema": SCHEMA, "strict": True}
    made = api.responses.create(model="chat", input="a", text={"format": format}, top_logprobs=1)
    assert list(json.loads(made.output_text)) == ["z", "a"]
    assert "".join(each.token for each in made.output[0].content[0].logprobs) == made.output_text
    tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in "fg"]
    named = {"type": "function", "name": "g"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        options = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
        (call,) = api.responses.create(model="chat", input="a", **options).output
        assert (call.name, list(json.loads(call.arguments))) == ("g", ["z", "a"])


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("completions", {"prompt": []}, "prompt"),
        ("completions", {"prompt": ["a", ""]}, "prompt"),
        ("completions", {"prompt": ["a", 1]}, "prompt"),
        ("completions", {"prompt": [tiny.VOCAB_SIZE]}, "prompt"),
        ("completions", {"prompt": ["a", "b" * 3000]}, "prompt"),
        ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("completions", {"prompt": "a", "best_of": 2}, "best_of"),
        ("completions", {"prompt": "a", "logprobs": 99}, "logprobs"),
        ("completions", {"prompt": "a", "echo": True, "logprobs": 1}, "echo"),
        ("embeddings", {"input": "a", "dimensions": 8}, "dimensions"),
        ("embeddings", {"input": "a" * 3000}, "input"),
        ("embeddings", {"input": [5, 6], "model": "text-embedding-3-small"}, "input"),
        ("chat/completions", {"messages": [user("a" * 3000)]}, "messages"),
        ("chat/completions", {"messages": [user("a")], "guided_regex": "("}, "guided_regex"),
        ("chat/completions", {"messages": [user("a")], "logit_bias": {"a": 1}}, "logit_bias"),
        ("responses", {"input": "a" * 3000}, "input"),
        ("responses", {"input": "a", "reasoning": {"effort": "much"}}, "reasoning.effort"),
    ],
)
def test_a_refusal_names_the_clients_field(mesh, route, fields, param):
    status, body = post(mesh, f"/v1/{route}", {"model": "chat"} | fields)
    assert (status, body["error"]["param"]) == (400, param), body
    wait_until_idle(mesh)
