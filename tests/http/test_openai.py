"""The OpenAI API through the official client, on plain stages."""

import base64
import gzip
import http.client
import io
import json

import numpy as np
import openai
import PIL.Image
import pytest
import soundfile

from http_kit import (
    TOKEN,
    audio_of,
    omni_fixtures,
    openai_client,
    picture,
    post,
    posted,
    recording,
    user,
    working,
)
from http_stages import PITCH
from meshes import eventually, metric, write_pipeline
from stagemesh import launch

running, mesh = omni_fixtures()
CHAT = "/v1/chat/completions"
SPOKEN = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
TOOLS = [{"type": "function", "function": {"name": "weather"}}]


@pytest.fixture
def api(mesh):
    with openai_client(mesh, TOKEN) as client:
        yield client


def chat(api, *messages, **options):
    messages = [user(each) if isinstance(each, str) else each for each in messages]
    return api.chat.completions.create(model="test", messages=messages, **options)


def seen(api, *messages, **options):
    return json.loads(chat(api, *messages, **options).choices[0].message.content)


def speak(api, text, voice="alloy", **options):
    return api.audio.speech.create(model="test", voice=voice, input=text, **options).content


def tone(data, format):
    """Seconds and pitch, as a program written for OpenAI would play it."""
    raw = {"format": "RAW", "subtype": "PCM_16", "samplerate": 24000, "channels": 1}
    samples, rate = soundfile.read(io.BytesIO(data), **(raw if "pcm" in format else {}))
    assert rate == 24000
    return len(samples) / rate, np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


def test_models(api):
    assert [model.id for model in api.models.list()] == [api.models.retrieve("test").id] == ["test"]
    with pytest.raises(openai.NotFoundError, match="this server has 'test'") as caught:
        api.models.retrieve("other")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


@pytest.mark.parametrize(
    ("limit", "text", "reason"), [(9, "a é c ", "stop"), (2, "a é ", "length")]
)
def test_chat_whole_and_streamed(api, limit, text, reason):
    whole = chat(api, "a é c", max_completion_tokens=limit)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, reason)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (5, len(text.split()))
    options = {"max_tokens": limit, "stream_options": {"include_usage": True}}
    *events, last = chat(api, "a é c", stream=True, **options)
    assert events[0].choices[0].delta.role == "assistant"
    assert "".join(event.choices[0].delta.content or "" for event in events) == text
    assert [event.choices[0].finish_reason for event in events][-2:] == [None, reason]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_the_stage_gets_history_pictures_and_parameters(api):
    developer = {"role": "developer", "content": "Be brief."}
    question = user("what", picture(b"x" * 3_000_000), "now")
    neutral = {"n": 1, "top_p": 1, "presence_penalty": 0, "user": "me", "seed": None}
    extra = {"params": {"answer": {"max_tokens": 7}}}
    got = seen(
        api,
        developer,
        question,
        temperature=0,
        reasoning_effort="none",
        extra_body=extra,
        **neutral,
    )
    assert got == {
        "text": "what\nnow",
        "messages": [{"role": "system", "content": "Be brief."}],
        "images": [["image/png", 3_000_000]],
        "params": {"max_tokens": 7, "temperature": 0, "tools": [], "enable_thinking": False},
    }


def test_a_stage_that_reads_no_parts_gets_only_the_questions_pictures(api):
    history = [user("a", picture(b"1")), {"role": "assistant", "content": "b"}]
    assert seen(api, *history, "report")["images"] == []
    asking = [*history, user(picture(b"22")), user("c", picture(b"333"))]
    called = chat(api, "a", tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": "call_1", "content": "sun"}
    for messages in (asking, [*asking, called, result]):
        assert [size for _, size in seen(api, *messages)["images"]] == [2, 3]


def test_speech_that_is_cut_short_says_so(api):
    for text, reason in [("a b", "stop"), ("cut b", "length")]:
        assert chat(api, text, **SPOKEN).choices[0].finish_reason == reason
        *_, last = chat(api, text, stream=True, **SPOKEN)
        assert last.choices[0].finish_reason == reason
    with pytest.raises(openai.BadRequestError, match="stage 'say': the speech was cut short"):
        speak(api, "cut")


def test_reasoning_and_tool_calls_there_and_back(api):
    whole = chat(api, "a", tools=TOOLS).choices[0]
    with api.chat.completions.stream(model="test", messages=[user("a")], tools=TOOLS) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        message = choice.message
        assert (choice.finish_reason, message.reasoning_content) == ("tool_calls", "Let me look.")
        calls = [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls]
        assert calls == [(f"call_{n}", "weather", f'{{"days": {n}}}') for n in (1, 2)]
    result = {"role": "tool", "tool_call_id": "call_1", "content": "sun"}
    _, called, last = seen(api, "a", whole.message, result)["messages"]
    assert (called["tool_calls"][1]["id"], last) == ("call_2", result)
    assert chat(api, "a", tools=TOOLS, tool_choice="none").choices[0].message.content == "a "


def test_a_spoken_conversation_hears_each_recording_of_its_history_once(api, mesh):
    first = user(recording(b"one two"))
    audio = [audio_of(event) for event in chat(api, first, stream=True, **SPOKEN)]
    assert "".join(each.get("transcript", "") for each in audio) == "one two "
    pcm = b"".join(base64.b64decode(each.get("data", "")) for each in audio)
    assert tone(pcm, "pcm") == pytest.approx((1, PITCH), rel=0.002)
    history = [first, {"role": "assistant", "audio": {"id": audio[0]["id"]}}]
    for requests in (3, 1):
        before = metric(mesh, "stagemesh_requests_total")
        got = seen(api, *history, user("report", recording(b"three")))
        assert metric(mesh, "stagemesh_requests_total") - before == requests
        assert [each["content"] for each in got["messages"]] == ["one two", "one two "]
        assert got["text"] == "report\nthree"


@pytest.mark.parametrize("format", ["wav", "mp3", "flac", "opus", "pcm16"])
def test_each_audio_format(api, format):
    options = SPOKEN | {"audio": {"voice": "alloy", "format": format}}
    audio = chat(api, "a b c d", **options).choices[0].message.audio
    assert audio.transcript == "a b c d "
    for data in (base64.b64decode(audio.data), speak(api, "a b c d", response_format=format)):
        seconds, pitch = tone(data, format)
        assert seconds == pytest.approx(2, abs=0.12 if format == "mp3" else 0.001)
        assert pitch == pytest.approx(PITCH, abs=1)


def test_speech_is_mp3_by_default_and_takes_voice_and_speed(api):
    assert soundfile.info(io.BytesIO(speak(api, "a"))).format == "MP3"
    data = speak(api, "report this", voice="high", speed=2, response_format="pcm")
    assert tone(data, "pcm") == pytest.approx((0.5, 2 * PITCH), rel=0.01)
    lines = speak(api, "a", response_format="pcm", stream_format="sse").split(b"\n\n")[:-1]
    *deltas, done = (json.loads(line.removeprefix(b"data: ")) for line in lines)
    pcm = b"".join(base64.b64decode(each["audio"]) for each in deltas)
    assert (len(pcm), done["type"]) == (24000, "speech.audio.done")


def test_transcriptions(api):
    options = {"model": "test", "file": b"one two "}
    create = api.audio.transcriptions.create
    assert create(**options, language="1", temperature=0.5).text == "one two 1"
    assert create(**options, response_format="text") == "one two \n"
    *deltas, done = create(**options, stream=True)
    assert "".join(each.delta for each in deltas) == done.text == "one two "


def test_images(api):
    def draw(seed, **options):
        made = api.images.generate(prompt="a", size="600x600", extra_body={"seed": seed}, **options)
        return [base64.b64decode(each.b64_json) for each in made.data]

    first, second = draw(1, n=2, output_format="png")
    assert PIL.Image.open(io.BytesIO(first)).size == (600, 600)
    assert [first] != [second] == draw(2)

    (event,) = api.images.generate(prompt="a", size="600x600", stream=True, extra_body={"seed": 1})
    assert (event.type, base64.b64decode(event.b64_json)) == ("image_generation.completed", first)
    with pytest.raises(openai.BadRequestError, match="no stage declares previews"):
        api.images.generate(prompt="a", stream=True, partial_images=1)
    with pytest.raises(openai.BadRequestError, match="message_parts"):
        api.images.edit(prompt="a", image=first)


def test_a_stage_with_previews_of_its_own_gives_its_last_picture(tmp_path):
    stage = {"uses": "http_stages:sketch", "output": "image", "params": {"seed": 5}}
    with launch(write_pipeline(tmp_path, {"draw": stage})) as mesh:
        images = openai_client(mesh).images
        made = images.generate(prompt="a", n=2, output_format="jpeg", partial_images=10)
    files = (io.BytesIO(base64.b64decode(each.b64_json)) for each in made.data)
    assert [PIL.Image.open(each).width for each in files] == [15, 16]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"n": 2}, "n"),
        (CHAT, {"logprobs": True}, "logprobs"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"language": "en"}, "language"),
        (CHAT, {"stream": "yes"}, "stream"),
        (CHAT, {"modalities": [["video"]]}, "modalities"),
        (CHAT, SPOKEN | {"audio": {"format": "wma"}}, "audio.format"),
        (CHAT, {"params": {"answer": 1}}, "params.answer"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [user("a")] * 4097}, "messages"),
        (CHAT, {"temprature": 0}, "temprature"),
        (CHAT, {"min_p": 0.1}, "min_p"),
        (CHAT, {"seed": 1}, "seed"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"max_tokens": 2**70}, "max_tokens"),
        (CHAT, {"max_tokens": 1.5}, "max_tokens"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"guided_regex": "a"}, "guided_regex"),
        (CHAT, {"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar"),
        (CHAT, {"tools": json.loads("[" * 30 + "]" * 30)}, "tools"),
        (CHAT, {"messages": [1]}, "messages[0]"),
        (CHAT, {"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "assistant", "audio": {"id": "x"}}]}, "messages[0].audio.id"),
        (CHAT, {"messages": [user({"type": "file"})]}, "messages[0].content[0].type"),
        (CHAT, {"messages": [user(recording(b""))]}, "messages[0].content[0].input_audio.data"),
        ("/v1/audio/speech", {"input": " "}, "input"),
        ("/v1/audio/speech", {"input": "a", "instructions": "Shout."}, "instructions"),
        ("/v1/images/generations", {"prompt": "a", "size": "8x16"}, "size"),
        ("/v1/images/generations", {"prompt": "a", "n": 11}, "n"),
        ("/v1/images/generations", {"prompt": "a", "output_format": "webp"}, "output_format"),
        ("/v1/images/generations", {"prompt": "a", "response_format": "url"}, "response_format"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(mesh, path, fields, param):
    status, body = post(mesh, path, ({"messages": [user("a")]} if path == CHAT else {}) | fields)
    assert (status, body["error"]["param"]) == (400, param)
    assert f"'{param}'" in body["error"]["message"]


def test_pictures_come_only_as_data(api):
    for url, cause in ((f"{api.base_url}models", "fetches nothing"), ("data:;base64,é", "base64")):
        with pytest.raises(openai.BadRequestError, match=cause):
            chat(api, user({"type": "image_url", "image_url": {"url": url}}))


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        (CHAT, "{", {}, 400),
        (CHAT, b"\xff\xfe\xfd", {}, 400),
        (CHAT, "[]", {}, 400),
        pytest.param(CHAT, "[" * 100_000, {}, 400, id="deep"),
        (CHAT, {"messages": [user("a")], "max_tokens": 2**70}, {}, 400),
        (CHAT, {"messages": [user("a")], "params": {"nobody": {"a": 1}}}, {}, 400),
        (CHAT, "{}", {"Content_Type": "text/plain"}, 415),
        (CHAT, "", {"Content_Length": str(65 * 2**20)}, 413),
        pytest.param(
            CHAT, gzip.compress(bytes(65 * 2**20), 1), {"Content_Encoding": "gzip"}, 413, id="gzip"
        ),
        ("/v1/audio/transcriptions", "x", {"Content_Type": "multipart/form-data"}, 400),
        ("/v1/audio/transcriptions", "x", {"Content_Type": "multipart/form-data; boundary=b"}, 400),
        ("/v1/moderations", "{}", {}, 404),
        ("/v1/models", "{}", {}, 405),
        (CHAT, {"messages": [user("a")]}, {"Origin": "http://site.example"}, 403),
        (CHAT, {"messages": [user("a")]}, {"Origin": "null"}, 403),
        ("/console/run", "{}", {"Host": "site.example", "Origin": "http://site.example"}, 403),
    ],
)
def test_bad_requests_have_openais_shape(mesh, path, body, headers, status):
    got, answer = post(mesh, path, body, **headers)
    assert (got, sorted(answer["error"])) == (status, ["code", "message", "param", "type"])


@pytest.mark.parametrize("host", ["localhost:1", "127.0.0.1", "[::1]:1"])
def test_our_own_pages_may_call(mesh, host):
    assert post(mesh, CHAT, {"messages": [user("a")]}, Host=host, Origin=f"http://{host}")[0] == 200


@pytest.mark.parametrize(
    ("code", "status"),
    [("INVALID_ARGUMENT", 400), ("RESOURCE_EXHAUSTED", 429), ("INTERNAL", 500)],
)
def test_a_failure_before_any_output_has_its_status(api, code, status):
    for stream in (False, True):
        with pytest.raises(openai.APIStatusError, match="stage 'answer': as asked") as caught:
            chat(api, code, stream=stream)
        assert caught.value.status_code == status


def test_a_failure_later_never_looks_like_an_end(api, mesh):
    stream = chat(api, "a INTERNAL", stream=True)
    with pytest.raises(openai.APIError, match="as asked"):
        list(stream)
    with posted(mesh, "/v1/audio/speech", {"input": "a break", "response_format": "pcm"}) as link:
        response = link.getresponse()
        with pytest.raises(http.client.IncompleteRead):
            response.read()


@pytest.mark.parametrize(
    ("path", "body", "stages"),
    [
        (CHAT, {"messages": [user("forever")], **SPOKEN}, {"answer", "say"}),
        (CHAT, {"messages": [user(recording(b"forever"))], "stream": True}, {"hear"}),
        (CHAT, {"messages": [user(recording(b"forever"), "a")]}, {"hear"}),
        ("/v1/audio/speech", {"input": "forever"}, {"say"}),
    ],
)
def test_closing_the_connection_stops_every_stage(mesh, path, body, stages):
    before = metric(mesh, "stagemesh_requests_total", code="CANCELLED")
    with posted(mesh, path, body):
        eventually(lambda: working(mesh) >= stages)
    eventually(lambda: not working(mesh))
    assert metric(mesh, "stagemesh_requests_total", code="CANCELLED") == before + 1


@pytest.mark.parametrize("format", ["mp3", "opus", "aac", "wav", "pcm"])
def test_speech_arrives_while_the_stage_works(mesh, format):
    body = {"input": "a b c d forever", "response_format": format}
    with posted(mesh, "/v1/audio/speech", body) as link:
        assert len(link.getresponse().read(2000)) == 2000
        assert working(mesh) == {"say"}
