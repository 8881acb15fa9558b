import asyncio
import base64
import io
import json
from types import SimpleNamespace

import PIL.Image
import pytest
import torch
from grpc import StatusCode
from openai import OpenAI
from PIL import ImageDraw

import tiny
import vision_kit
import vllm_on_cpu
from meshes import cli
from stage_calls import Call, call, ids_of, loaded
from stagemesh import Audio, Chunk, Image, MeshError, launch
from stagemesh.pipeline.load import load_pipeline
from stagemesh_services.engines.interface import EMBEDDED, Token
from stagemesh_services.media.images import encode_png
from stagemesh_services.models.smolvlm.encoder import Encoder
from stagemesh_services.models.smolvlm.language import Language
from vision_kit import WholeModel, noise

REAL = "HuggingFaceTB/SmolVLM-256M-Instruct"
A, B = noise(), noise(20, 70, seed=1)
IMAGE_A, IMAGE_B = Chunk(image=encode_png(A)), Chunk(image=encode_png(B))
HISTORY = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello")]


def said(*messages):
    return Chunk(messages=[{"role": role, "content": text} for role, text in messages])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return vision_kit.checkpoint(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def whole(checkpoint):
    return WholeModel(checkpoint)


@pytest.fixture(scope="module")
def encoder(checkpoint):
    with loaded(Encoder, checkpoint, dtype="float32") as stage:
        yield stage


@pytest.fixture(scope="module")
def language(checkpoint):
    with loaded(Language, checkpoint, **{"engine": "torch", "dtype": "float32"}) as stage:
        yield stage


@pytest.fixture(scope="module")
def answer(encoder, language):
    async def through_both(chunks, **params):
        embedded = await call(encoder, chunks, ["answer"], **params)
        return ids_of(await call(language, embedded, max_tokens=12))

    return through_both


CASES = {
    "text alone": ([Chunk(text="Why"), Chunk(text="?")], [("user", "Why?")]),
    "image alone": ([IMAGE_A], [("user", A)]),
    "one image": ([IMAGE_A, Chunk(text="Why?")], [("user", A, "Why?")]),
    "text first": ([Chunk(text="Why?"), IMAGE_B], [("user", B, "Why?")]),
    "two images": ([IMAGE_A, IMAGE_B, Chunk(text="Why?")], [("user", A, B, "Why?")]),
    "messages": ([IMAGE_A, said(*HISTORY, ("user", "Why?"))], [*HISTORY, ("user", A, "Why?")]),
    "context first": (
        [said(*HISTORY), Chunk(segment_end=True), IMAGE_B, Chunk(text="Why?")],
        [*HISTORY, ("user", B, "Why?")],
    ),
    "parts": (
        [
            said(
                ("user", ["a", IMAGE_B.image]),
                ("assistant", "b"),
                ("user", ["c", IMAGE_A.image, "d"]),
            )
        ],
        [("user", "a", B), ("assistant", "b"), ("user", "c", A, "d")],
    ),
}


@pytest.mark.parametrize("split", [True, False])
def test_answers_equal_the_whole_models_even_when_batched(answer, whole, split):
    async def together():
        return await asyncio.gather(*(answer(c, split_images=split) for c, _ in CASES.values()))

    got = dict(zip(CASES, asyncio.run(together()), strict=True))
    assert got == {
        name: whole.greedy(whole.inputs(*messages, do_image_splitting=split))
        for name, (_, messages) in CASES.items()
    }
    assert len(set(map(tuple, got.values()))) == len(CASES)


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (1, 3000), (3000, 1)])
def test_extreme_shapes(answer, whole, size):
    got = asyncio.run(answer([Chunk(image=encode_png(noise(*size)))]))
    assert got == whole.greedy(whole.inputs(("user", noise(*size))))


def test_a_later_turn_continues_the_conversation(answer, whole):
    got = asyncio.run(answer([IMAGE_A, Chunk(text="a", segment_end=True), Chunk(text="b")]))
    inputs = whole.inputs(("user", A, "a"))
    first = whole.greedy(inputs)
    # Random ids are not text, so they take the place of a mark in the template's rendering.
    rendered = whole.inputs(("user", "a"), ("assistant", "@"), ("user", "b"))["input_ids"][
        0
    ].tolist()
    more = rendered[rendered.index(whole.processor.tokenizer.convert_tokens_to_ids("@")) + 1 :]
    ids = torch.cat([inputs["input_ids"], torch.tensor([first + more])], 1)
    inputs.update(input_ids=ids, attention_mask=torch.ones_like(ids))
    assert got == first + whole.greedy(inputs)


@pytest.mark.parametrize("how", ["its end token", "a stop string", "an interruption"])
def test_an_answer_is_closed_once_however_it_ended(encoder, language, whole, monkeypatch, how):
    tokenizer, prompts = whole.processor.tokenizer, []

    async def generate(prompt, sampling, embeds, origin):
        prompts.append(list(prompt))
        for token in tokenizer.encode("one. two"):
            yield Token(token, "")
        yield Token(tokenizer.convert_tokens_to_ids("<end_of_utterance>"), "stop")

    async def converse():
        asked = [Chunk(text="a", segment_end=True), Chunk(text="b", segment_end=True)]
        first, second = await call(encoder, asked, ["answer"])
        talk = Call(language, first, params={"stop": ["."] if how == "a stop string" else []})
        await talk.turn()
        if how == "an interruption":
            await talk.interrupt(0, "on")
        talk.send(second, None)
        await talk.turn()
        return first, second

    session = SimpleNamespace(generate=generate, feed=None, close=lambda: None)
    monkeypatch.setattr(language._chat.model._engine, "session", lambda request: session)
    turns = asyncio.run(converse())
    kept = {"its end token": "one. two", "a stop string": "one", "an interruption": "on"}[how]
    expected = whole.inputs(("user", "a"), ("assistant", kept), ("user", "b"))["input_ids"][0]
    embed, rows = (
        whole.model.get_input_embeddings(),
        iter(torch.cat([torch.tensor(t.embeds) for t in turns])),
    )
    got = [next(rows) if token == EMBEDDED else embed.weight[token] for token in prompts[1]]
    assert torch.equal(torch.stack(got), embed(expected))


def test_a_turn_that_is_lost_between_the_stages_loses_no_picture_or_opening(
    encoder, language, whole
):
    async def converse():
        asked = [IMAGE_A, Chunk(text="a", segment_end=True), Chunk(text="b")]
        _, second = await call(encoder, asked, ["answer"])
        talk = Call(language, params={"max_tokens": 12})
        await talk.interrupt(0)
        talk.send(second, None)
        return ids_of([chunk async for chunk in talk])

    expected = whole.greedy(whole.inputs(("user", A, "a"), ("assistant", ""), ("user", "b")))
    assert asyncio.run(converse()) == expected


def test_new_messages_replace_the_history_and_its_cached_pictures(answer, whole):
    other = noise(seed=2)  # as many rows as A has, so only their values tell the prompts apart
    first, second = (said(("user", [encode_png(each), "Why?"])) for each in (A, other))
    got = asyncio.run(answer([first, Chunk(segment_end=True), second]))
    expected = [whole.greedy(whole.inputs(("user", each, "Why?"))) for each in (A, other)]
    assert got == expected[0] + expected[1] and expected[0] != expected[1]


def test_a_picture_is_encoded_once_for_each_way_of_splitting_it(encoder, answer, whole):
    picture, tiles = noise(seed=9), []

    async def ask(text, split=True):
        return await answer(
            [Chunk(image=encode_png(picture)), Chunk(text=text)], split_images=split
        )

    async def main():
        return [*await asyncio.gather(ask("a"), ask("b")), await ask("c"), await ask("d", False)]

    with encoder._model.connector.register_forward_hook(lambda *call: tiles.extend(call[2])):
        got = asyncio.run(main())
    assert len(tiles) == 5 + 1
    assert got[2] == whole.greedy(whole.inputs(("user", picture, "c")))


def test_the_spelling_of_a_picture_is_text(encoder):
    spelled, plain = (
        asyncio.run(call(encoder, [IMAGE_A, Chunk(text=text)]))[0]
        for text in ("<image>", "(image)")
    )
    assert spelled.embeds.shape == plain.embeds.shape


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [
        ([IMAGE_A, Chunk(image=Image(b"junk"))], "image 2: the image is not a readable PNG"),
        ([Chunk(audio=Audio(file=b"x"))], "got audio"),
        ([Chunk(text="a" * 600)], r"has 6\d\d tokens, but the context holds 512"),
        ([IMAGE_A] * 30, "context holds 512"),
        ([Chunk(image=Image(b"never decoded"))] * 200, r"at least 8\d\d tokens"),
    ],
)
def test_bad_input_is_named(answer, chunks, cause):
    with pytest.raises(MeshError, match=cause) as caught:
        asyncio.run(answer(chunks))
    assert caught.value.code is StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("rest", [[Chunk(image=Image(b"junk"))], [IMAGE_A] * 30])
def test_a_prompt_is_refused_before_any_picture_is_encoded(encoder, rest):
    new, passes = Chunk(image=encode_png(noise(seed=10 + len(rest)))), []
    with (
        encoder._model.connector.register_forward_hook(lambda *call: passes.append(call)),
        pytest.raises(MeshError, match=r"image 2|context holds"),
    ):
        asyncio.run(call(encoder, [new, *rest]))
    assert not passes


def test_a_prompts_pictures_share_a_pass_and_need_no_cache(checkpoint, encoder):
    chunks, sizes = [IMAGE_A, IMAGE_B, IMAGE_A], []
    with loaded(Encoder, checkpoint, dtype="float32", media_cache_mib=0) as bare:
        bare._model.connector.register_forward_hook(lambda *call: sizes.append(len(call[2])))
        got, wanted = (asyncio.run(call(e, chunks, split_images=False)) for e in (bare, encoder))
    torch.testing.assert_close(got[0].embeds, wanted[0].embeds)
    assert sizes == [2]


def test_a_checkpoint_resolves_to_the_pipeline(checkpoint):
    pipeline = load_pipeline(checkpoint)
    assert pipeline.name == "vision"
    assert [stage.model for stage in pipeline.stages.values()] == [checkpoint] * 2


def test_another_model_is_refused(tmp_path):
    with pytest.raises(MeshError, match="has the model type 'llama', not 'idefics3'"):
        loaded(Encoder, tiny.causal_checkpoint(tmp_path))


@pytest.mark.models
@pytest.mark.parametrize("engine", vllm_on_cpu.ENGINES)
def test_the_real_model_reads_a_rotated_photo_as_the_whole_model_does(tmp_path, engine):
    upright = PIL.Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(upright).text((40, 90), "HELLO", "red", font_size=100)
    exif, file = PIL.Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(file, "JPEG", exif=exif)
    (tmp_path / "photo.jpg").write_bytes(file.getvalue())
    question = "What does the text say?"

    args = {"dtype": "float32"}
    if engine == "vllm":
        args = vllm_on_cpu.ARGS | {"context_length": 1024}

    with vllm_on_cpu.environment():
        result = cli(
            *("run", "vision", "--json", "--image", tmp_path / "photo.jpg", "--text", question),
            *("--param", "see.split_images=false", "--param", "answer.max_tokens=12", "--cpu"),
            *("--set", "stages.see.args.dtype=float32", "--set", f"stages.answer.engine={engine}"),
            *("--set", f"stages.answer.args={json.dumps(args)}"),
        )
    assert result.returncode == 0, result.stderr
    output = json.loads(result.stdout)["outputs"]["answer"]
    assert "hello" in output["text"].lower()
    whole, shown = WholeModel(REAL), PIL.Image.open(file).rotate(-90, expand=True)
    inputs = whole.inputs(("user", shown, question), do_image_splitting=False)
    assert output["token_ids"] == whole.greedy(inputs)


@pytest.mark.models
def test_the_real_model_answers_about_a_picture_of_an_earlier_turn():
    picture = PIL.Image.new("RGB", (400, 200), "white")
    ImageDraw.Draw(picture).text((50, 50), "TIGER", "black", font_size=100)
    url = f"data:image/png;base64,{base64.b64encode(encode_png(picture).data).decode()}"
    shown = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Look."}]
    messages = [
        {"role": "user", "content": shown},
        {"role": "assistant", "content": "I see it."},
        {"role": "user", "content": "What word is written in the picture?"},
    ]
    with launch("vision", overrides=["stages.see.params.split_images=false"], cpu=True) as mesh:
        client = OpenAI(base_url=f"http://{mesh.describe().http_address}/v1", api_key="none")
        answer = client.chat.completions.create(model="vision", messages=messages, max_tokens=16)
    assert "tiger" in answer.choices[0].message.content.lower()
