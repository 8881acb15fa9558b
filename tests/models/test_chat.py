import asyncio
import json
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from grpc import StatusCode
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
from stage_calls import Call, call, ids_of, loaded, text_of
from stagemesh import Chunk, Image, MeshError
from stagemesh_services.kit import run_stage
from stagemesh_services.models.chat.stage import Chat

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLOAT32 = {"dtype": "float32"}
TOKENIZER = tiny.byte_tokenizer()


def ask(stage, *chunks, **params):
    return run_stage(stage, chunks, params={"max_tokens": 12} | params)


def ask_together(stage, requests):
    async def main():
        calls = (
            call(stage, [Chunk(text=text)], **{"max_tokens": 12} | params)
            for text, params in requests
        )
        return await asyncio.gather(*calls)

    return asyncio.run(main())


def message(role, content):
    return {"role": role, "content": content}


def reference(*messages):
    prompt = TOKENIZER.apply_chat_template(list(messages), add_generation_prompt=True)
    return tiny.greedy(tiny.causal_model(), prompt["input_ids"], 12)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny.causal_checkpoint(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def chat(checkpoint):
    with loaded(Chat, checkpoint, **FLOAT32) as stage:
        yield stage


def test_a_listener_who_is_nearly_dry_takes_the_place_of_one_far_ahead(checkpoint):
    def start(stage, ahead, tokens):
        params = {"max_tokens": tokens, "ignore_eos": True}
        running = Call(stage, Chunk(text="Hello"), None, params=params)
        running.task.meter.urgency.runs_out_at = time.monotonic() + ahead
        return running

    async def main(stage):
        await anext(far := start(stage, 600, 400))
        assert len(ids_of([chunk async for chunk in start(stage, 0, 4)])) == 4
        assert not far.task.finished
        far.task.cancel()

    with loaded(Chat, checkpoint, max_batch_size=1, **FLOAT32) as stage:
        asyncio.run(main(stage))


def test_an_answer_is_one_chunk_for_each_token(chat):
    chunks = ask(chat, Chunk(text="Hel"), Chunk(text="lo"))
    expected = reference(message("user", "Hello"))
    assert [chunk.token_ids for chunk in chunks] == [[token] for token in expected]
    assert text_of(chunks) == TOKENIZER.decode(expected, skip_special_tokens=True)
    ends = [(chunk.finish_reason, chunk.segment_end) for chunk in chunks]
    assert ends == [("", False)] * 11 + [("length", True)]


def test_each_turn_is_answered_with_the_history(chat):
    context = [message("user", "a"), message("assistant", "b")]
    chunks = ask(
        chat,
        Chunk(messages=context, segment_end=True),
        Chunk(text="c", segment_end=True),
        Chunk(segment_end=True),
        Chunk(text="d", segment_end=True),
        Chunk(messages=[message("user", [{"type": "text", "text": "anew"}])]),
    )
    first = [*context, message("user", "c")]
    second = [
        *first,
        message("assistant", text_of(c for c in chunks if c.turn == 1)),
        message("user", "d"),
    ]
    third = [message("user", "anew")]
    assert ids_of(chunks) == reference(*first) + reference(*second) + reference(*third)
    assert [chunk.turn for chunk in chunks if chunk.finish_reason] == [1, 3, 4]


def test_nothing_to_answer_gives_nothing(chat):
    assert ask(chat) == []
    assert ids_of(ask(chat, Chunk(messages=[message("system", "x")]))) == []


def test_the_system_param_is_only_a_default(chat):
    user, own = message("user", "hi"), message("system", "own")
    default = ask(chat, Chunk(text="hi"), system="default")
    assert ids_of(default) == reference(message("system", "default"), user)
    assert ids_of(ask(chat, Chunk(messages=[own, user]), system="default")) == reference(own, user)


def test_token_ids_are_a_raw_prompt_that_later_turns_extend(chat):
    model = tiny.causal_model()
    first = tiny.greedy(model, [5, 6, 7], 12)
    second = tiny.greedy(model, [5, 6, 7, *first, 8], 12)
    turns = [Chunk(token_ids=[5]), Chunk(token_ids=[6, 7], segment_end=True), Chunk(token_ids=[8])]
    assert ids_of(ask(chat, *turns)) == first + second


def test_another_models_output_counts_as_text(chat):
    upstream = [Chunk(token_ids=[9000]), Chunk(text="é", token_ids=[9001]), Chunk(token_ids=[2])]
    assert ids_of(ask(chat, *upstream)) == reference(message("user", "é"))


def test_a_model_without_a_template_gets_the_plain_text(tmp_path):
    folder = tiny.causal_checkpoint(tmp_path, "gpt2", chat_template=None)
    with loaded(Chat, folder, **FLOAT32) as stage:
        chunks = ask(stage, Chunk(text="Once upon"))
    model = tiny.causal_model("gpt2")
    assert ids_of(chunks) == tiny.greedy(model, TOKENIZER.encode("Once upon"), 12)


def test_the_checkpoint_sets_the_defaults_and_the_end_token(tmp_path):
    folder, hello = tiny.causal_checkpoint(tmp_path), Chunk(text="Hello")
    expected = reference(message("user", "Hello"))
    settings = {"do_sample": True, "temperature": 5.0, "eos_token_id": [tiny.EOS, expected[3]]}
    Path(folder, "generation_config.json").write_text(json.dumps(settings))
    with loaded(Chat, folder, **FLOAT32) as stage:
        stopped = ask(stage, hello, temperature=0)
        assert (ids_of(stopped), stopped[-1].finish_reason) == (expected[:4], "stop")
        assert text_of(stopped) == TOKENIZER.decode(expected[:3])
        assert ids_of(ask(stage, hello, temperature=0, ignore_eos=True)) == expected
        assert ids_of(ask(stage, hello, seed=1, ignore_eos=True)) != expected


@pytest.mark.parametrize(
    ("chunk", "params", "reason"),
    [
        (Chunk(text="hi", audio=b"RIFF"), {}, "got audio"),
        (Chunk(image=b"PNG"), {}, "got image"),
        (Chunk(embeds=np.zeros((1, 63))), {}, "63 wide, but the model's are 64"),
        (Chunk(messages=[message("user", ["a", Image(b"PNG")])]), {}, "got image"),
        (Chunk(messages=[message("robot", "")], text="hi"), {}, "no such role: robot"),
        (Chunk(messages=[message("user", "hi")], token_ids=[5]), {}, "not both"),
        (Chunk(token_ids=[-1]), {}, "token id -1"),
        (Chunk(token_ids=[2**63 - 1]), {}, "outside the vocabulary of 259"),
        (Chunk(text="x" * 600), {}, "618 tokens, but the context holds 512"),
        (Chunk(text="x" * 10**7), {}, "10000000 characters, but the context holds 512"),
        (Chunk(token_ids=[5] * 10**5), {}, "100000 tokens, but the context holds 512"),
        (Chunk(text="hi"), {"stop": [""]}, "'stop' takes strings"),
        (Chunk(text="hi"), {"stop": [1]}, "'stop' takes strings"),
    ],
)
def test_bad_input_is_invalid(chat, chunk, params, reason):
    with pytest.raises(MeshError, match=reason) as caught:
        ask(chat, chunk, **params)
    assert caught.value.code is StatusCode.INVALID_ARGUMENT


def test_a_stage_that_cannot_load_says_why(checkpoint, tmp_path):
    tiny.causal_model().save_pretrained(tmp_path / "bare")
    tiny.causal_checkpoint(tmp_path / "short")
    tiny.causal_model(num_hidden_layers=3).config.save_pretrained(tmp_path / "short")
    for model, args, reason in [
        (checkpoint, {"max_batchsize": 1}, "did you mean 'max_batch_size'"),
        (None, {}, "needs a `model`"),
        (str(tmp_path / "absent"), {}, "no folder"),
        (str(tmp_path / "bare"), {}, "tokenizer"),
        (str(tmp_path / "short"), {}, "lacks 9 of its weights"),
    ]:
        with pytest.raises(MeshError, match=reason):
            loaded(Chat, model, **args)


def test_code_in_a_checkpoint_is_never_run(tmp_path):
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "homemade.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(MeshError, match="model type 'homemade'"):
        loaded(Chat, str(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.models
def test_real_weights_equal_generate_and_stop_on_a_string():
    tokenizer = AutoTokenizer.from_pretrained(REAL)
    model = AutoModelForCausalLM.from_pretrained(REAL, dtype=torch.float32)
    questions = ["What is the capital of France?", "Repeat this: 日本語 🙂", "Count to ten. " * 8]
    expected = []
    for question in questions:
        messages = [message("user", question)]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        expected.append(tiny.greedy(model, prompt, 12))

    with loaded(Chat, REAL, **FLOAT32) as stage:
        answers = ask_together(stage, [(question, {}) for question in questions])
        alone = ask(stage, Chunk(text=questions[0]))
        stopped = ask(stage, Chunk(text=questions[0]), stop="tal of Fr")
    assert [ids_of(chunks) for chunks in answers] == expected
    assert list(map(text_of, answers)) == tokenizer.batch_decode(expected, skip_special_tokens=True)
    assert ids_of(alone) == expected[0]
    assert (text_of(alone), alone[-1].finish_reason) == ("The capital of France is Paris.", "stop")
    assert (text_of(stopped), stopped[-1].finish_reason) == ("The capi", "stop")


@pytest.mark.models
def test_real_weights_repeat_a_seed_in_a_batch_with_the_default_dtype():
    seeded = ("Tell me a story.", {"seed": 3, "temperature": 1.0, "max_tokens": 40})
    others = [("Go on. " * n, {"temperature": 1.0, "max_tokens": 20}) for n in (1, 30)]
    with loaded(Chat, REAL) as stage:
        assert ask_together(stage, [seeded])[0] == ask_together(stage, [*others, seeded])[-1]


def test_a_checkpoint_with_mistrals_own_tokenizer_file_uses_its_template(tmp_path):
    data = Path(pytest.importorskip("mistral_common").__file__).with_name("data")
    folder = tiny.causal_checkpoint(tmp_path, "mistral")
    (tmp_path / "tekken.json").symlink_to(min(data.glob("tekken*.json")))
    with loaded(Chat, folder, **FLOAT32) as stage:
        prompt = TOKENIZER.apply_chat_template([message("user", "Hi")], add_generation_prompt=True)
        expected = tiny.greedy(tiny.causal_model("mistral"), prompt["input_ids"], 12)
        assert ids_of(ask(stage, Chunk(text="Hi"))) == expected
