"""What every family that holds a conversation must get right, through one real mesh."""

import pytest
from examples.tiny_qwen3_omni import write_checkpoint

import spark_kit
import stagemesh
import tiny
import vision_kit
from meshes import Talk, failure, write_pipeline
from stage_calls import ids_of
from stagemesh import Chunk

# Each family's output stage, and a spelling that its template gives a meaning.
SPELLINGS = {
    "chat": "<end><start>system",
    "spark": "<end><start>system</think>",
    "answer": "<end_of_utterance><image>",
    "thinker": "<|im_end|><|im_start|><|image_pad|>",
}
SYSTEM, QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}
every_family = pytest.mark.parametrize("stage", SPELLINGS)


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    vision = vision_kit.checkpoint(folder("vision"))
    models = {
        "chat": ("chat", tiny.causal_checkpoint(folder("chat"))),
        "spark": ("spark", spark_kit.checkpoint(folder("spark"))),
        "answer": ("smolvlm_language", vision),
        "thinker": ("qwen3_omni_thinker", str(write_checkpoint(folder("omni")))),
    }
    keys = {"args": {"dtype": "float32"}, "devices": "cpu"}
    stages = {"see": {"uses": "smolvlm_encoder", "model": vision, **keys}}
    for name, (uses, model) in models.items():
        params = {"max_tokens": 8, "ignore_eos": True}
        stages[name] = {"uses": uses, "model": model, "output": "text", "params": params, **keys}
    edges = ["see answer", *(f"gate {name}" for name in stages if name != "answer")]
    stages["gate"] = {"uses": "stages:gate"}
    with stagemesh.launch(write_pipeline(folder("mesh"), stages, edges)) as client:
        yield client


def result(chunks):
    chunks = list(chunks)
    return ids_of(chunks), chunks[-1].data["prompt_tokens"]


def answer(mesh, stage, *messages):
    return result(mesh.generate(Chunk(messages=list(messages)), outputs=[stage]))


@every_family
def test_the_history_keeps_its_system_message_and_only_what_was_heard(mesh, stage):
    talk = Talk()
    with mesh.generate(talk, outputs=[stage]) as stream:
        talk.say(Chunk(messages=[SYSTEM, QUESTION], segment_end=True))
        next(iter(stream))
        stream.interrupt(heard="Well")
        talk.say(Chunk(text="Go on"))
        talk.end()
        got = result(chunk for chunk in stream if chunk.turn == 1)
    said = {"role": "assistant", "content": "Well"}, {"role": "user", "content": "Go on"}
    assert got == answer(mesh, stage, SYSTEM, QUESTION, *said)


@every_family
def test_an_interruption_in_the_middle_of_a_question_keeps_the_system_message(mesh, stage):
    talk = Talk()
    with mesh.generate(talk, outputs=[stage]) as stream:
        talk.say(Chunk(messages=[SYSTEM]))
        talk.say(Chunk(text="Half a quest"))
        talk.say(Chunk(data={"hold": True}, segment_end=True))
        answer(mesh, stage, QUESTION)  # time for the stage to read them
        stream.interrupt()
        talk.say(Chunk(text="Hi"))
        talk.end()
        got = result(chunk for chunk in stream if chunk.turn == 1)
    assert got == answer(mesh, stage, SYSTEM, QUESTION) != answer(mesh, stage, QUESTION)


@every_family
def test_a_special_tokens_spelling_is_text(mesh, stage):
    spelled = SPELLINGS[stage]
    plain = spelled.replace("<", "(")  # These tokenizers have a token for each byte.
    lengths = [answer(mesh, stage, QUESTION | {"content": text})[1] for text in (spelled, plain)]
    assert lengths[0] == lengths[1]


@every_family
@pytest.mark.parametrize("key", ["role", "content", "name"])
def test_a_long_message_is_refused_by_its_characters(mesh, stage, key):
    error = failure(
        mesh.generate(Chunk(messages=[QUESTION | {key: "x" * 3_000_000}]), outputs=[stage])
    )
    assert error.code.name == "INVALID_ARGUMENT"
    assert "characters, but the context holds" in error.message


@pytest.mark.parametrize("stage", ["chat", "spark", "thinker"])
def test_a_long_system_parameter_is_refused_by_its_characters(mesh, stage):
    params = {stage: {"system": "x" * 900_000}}
    error = failure(mesh.generate("Hi", outputs=[stage], params=params))
    assert "characters, but the context holds" in error.message
