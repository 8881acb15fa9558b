"""What is particular to each family about tools: pictures, speech, and Spark's text."""

import asyncio
import json

import pytest
import torch
from examples.tiny_qwen3_omni import write_checkpoint

import spark_kit
import stagemesh
import vision_kit
from stage_calls import Call, call, loaded, text_of
from stagemesh import Chunk
from stagemesh_services.media.images import encode_png
from stagemesh_services.models.qwen3_omni.talker import Talker
from stagemesh_services.models.qwen3_omni.thinker import Thinker
from stagemesh_services.models.smolvlm.encoder import Encoder
from stagemesh_services.models.smolvlm.language import Language
from stagemesh_services.models.spark.stage import Spark
from tool_kit import Script, calls_of, tool

TOOLS = [tool("f", {"on": {"type": "boolean"}})]
CALL = '<tool_call>\n{"name": "f", "arguments": {"on": true}}\n</tool_call>'
ONE_CALL = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
EITHER = ([("f", {"on": True})], [("f", {"on": False})])
PENDING = {"role": "assistant", "pending": True}
GREETING = [{"role": "system", "content": text} for text in ("A bakery.", "Greet.")] + [PENDING]
HI = [Chunk(text="Hi")]


def run(stage, chunks, targets=("client",), **params):
    return asyncio.run(call(stage, chunks, targets, **params))


def test_a_broken_call_of_sparks_is_text_for_the_client_alone(tmp_path, monkeypatch):
    async def main():
        talk = Call(stage, *HI, None, params=params, targets=("client", "speak"))
        told = text_of([chunk async for chunk in talk])
        spoken = talk.sinks["speak"]
        return told, text_of(spoken.get_nowait() for _ in range(spoken.qsize()))

    params = {"tools": TOOLS, "enable_thinking": False}
    with loaded(Spark, spark_kit.checkpoint(tmp_path), engine="torch", dtype="float32") as stage:
        assert calls_of(run(stage, HI, **ONE_CALL | params)) in EITHER
        Script(stage, monkeypatch, "So <tool_call>g</tool_call>.")
        assert asyncio.run(main()) == ("So <tool_call>g</tool_call>.", "So .")


def test_vision_is_told_of_tools_and_results_and_greets(tmp_path, monkeypatch):
    folder = vision_kit.checkpoint(tmp_path)
    with (
        loaded(Encoder, folder, dtype="float32") as see,
        loaded(Language, folder, engine="torch", dtype="float32") as answer,
    ):
        seen = run(see, [Chunk(image=encode_png(vision_kit.noise())), *HI], ["answer"])
        assert calls_of(run(answer, seen, **ONE_CALL)) in EITHER
        assert run(answer, run(see, [Chunk(messages=GREETING)], ["answer"]), max_tokens=2)

        def embeds(*messages):
            return run(see, [Chunk(messages=list(messages))], ["answer"])[0].embeds.tolist()

        made = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"on": True}}]}
        told = "Result of the call:\n42\nTell me the answer in words."
        assert embeds(made, {"role": "tool", "content": "42"}) == embeds(
            {"role": "assistant", "content": CALL}, {"role": "user", "content": told}
        )

        script = Script(answer, monkeypatch, "Ok")
        run(answer, seen, tools=TOOLS)
        start, *added = script.prompts[0][: 1 - len(seen[0].embeds)]
        text = answer._chat._tokenizer.decode(added)
        assert start < 0 and text.startswith("system:") and text.endswith("<end_of_utterance>\n")
        assert json.dumps(TOOLS[0]["function"]) in text


def test_qwen3_omnis_talker_gets_only_the_answers_text(tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path)
    template = json.loads((folder / "chat_template.json").read_text())
    template["chat_template"] += "{# It may write <think>. #}"
    (folder / "chat_template.json").write_text(json.dumps(template))
    with (
        loaded(Thinker, folder, dtype="float32") as thinker,
        loaded(Talker, folder, dtype="float32") as talker,
    ):

        def speech(thought):
            said = run(talker, thought, temperature=0, max_tokens=30, ignore_eos=True)
            return text_of(said), [c.data["codes"].tolist() for c in said if "codes" in c.data]

        def rows(thought):
            return torch.cat([torch.tensor(c.embeds) for c in thought if c.embeds is not None])

        greeted = run(thinker, [Chunk(messages=GREETING)], ["talker"], choice=["Hi"], n=2)
        assert speech(greeted)[0] == text_of(greeted) == "Hi"

        Script(thinker, monkeypatch, "a<b.", f"<think>hm</think>\na<b.\n{CALL}", CALL)
        plain = run(thinker, HI, ["talker"])
        mixed, only_call = (run(thinker, HI, ["talker"], tools=TOOLS) for _ in range(2))
        assert calls_of(mixed) == calls_of(only_call) == EITHER[0]
        assert torch.equal(rows(mixed), rows(plain))
        assert speech(mixed) == speech(plain) != speech(only_call) == ("", [])


@pytest.mark.models
def test_smollm2_calls_a_tool_reads_its_result_and_fills_a_schema():
    weather = tool("get_weather", {"city": {"type": "string"}})
    question = {"role": "user", "content": "What is the weather in Paris?"}
    person = tool("person", {"name": {"type": "string"}, "age": {"type": "integer"}})["function"]
    shape = {"type": "json_schema", "json_schema": {"schema": person["parameters"]}}
    with stagemesh.launch("chat") as client:

        def ask(*messages, **params):
            params = {"chat": {"temperature": 0, "max_tokens": 100} | params}
            return list(client.generate(Chunk(messages=list(messages)), params=params))

        asked = ask(question, tools=[weather], tool_choice="required")
        assert calls_of(asked) == [("get_weather", {"city": "Paris"})]
        assert (text_of(asked), asked[-1].finish_reason) == ("", "tool_calls")
        calls = [each for chunk in asked for each in chunk.data.get("tool_calls", ())]
        made, result = {"role": "assistant", "tool_calls": calls}, "Sunny, 23 degrees"
        told = ask(question, made, {"role": "tool", "content": result}, tools=[weather])
        assert "23" in text_of(told) and not calls_of(told)
        filled = ask({"role": "user", "content": "Ann is 31. Who is she?"}, response_format=shape)
        assert text_of(filled) == '{"name": "Ann", "age": 31}'
