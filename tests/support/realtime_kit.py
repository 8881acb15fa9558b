"""Calls to /v1/realtime, in which every event of the server's must fit OpenAI's types."""

import base64
import contextlib
import itertools
import json
import queue
import threading
import time

import numpy as np
import soxr
from openai.types import realtime
from pydantic import BaseModel, TypeAdapter
from websockets import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

from detector_kit import recording
from http_kit import openai_client
from paths import ROOT
from stagemesh import Audio
from voice_kit import RATE as RECORDING_RATE

RATE = 24000
QUESTION = ROOT / "examples/question.wav"
WEATHER = ROOT / "examples/clients/weather.wav"
HEARD = "conversation.item.input_audio_transcription.completed"
PICTURE = {"type": "input_image", "image_url": "data:image/png;base64,MTIzNDU="}
TOOL = {"type": "function", "name": "weather", "parameters": {"type": "object"}}
WAV = {"type": "input_audio", "audio": "AAAAAAAA", "format": "wav"}
_EVENT = TypeAdapter(realtime.RealtimeServerEvent)
# An event's own type has a session as it is asked for, without its id.
_SESSIONS = {
    "realtime": realtime.RealtimeSessionCreateResponse,
    "transcription": realtime.RealtimeTranscriptionSessionCreateResponse,
}


def validated(frame):
    """The event, if it is strict JSON, has every field that it needs, and has no other."""
    event = json.loads(frame, parse_constant=_refuse)
    parsed = _EVENT.validate_python(event, strict=True)
    if session := event.get("session"):
        _SESSIONS[session["type"]].model_validate(session, strict=True)
        for name in ("id", "object", "expires_at"):
            del parsed.session.model_extra[name]
    assert not list(_unknown(parsed)), event
    return event


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def _unknown(value):
    if isinstance(value, BaseModel):
        yield from value.model_extra or ()
        value = list(vars(value).values())
    for each in value if isinstance(value, list) else ():
        yield from _unknown(each)


def pcm_of(path, rate=RATE):
    return Audio.from_samples(soxr.resample(recording(path), RECORDING_RATE, rate), rate).pcm


def encoded(data):
    return base64.b64encode(data).decode()


def sound_of(events):
    deltas = (each["delta"] for each in events if each["type"] == "response.output_audio.delta")
    return b"".join(map(base64.b64decode, deltas))


def text_of(response):
    (part,) = response["output"][0]["content"]
    return part["text"] if part["type"] == "output_text" else part["transcript"]


def message(*parts, role="user", **more):
    kind = "output_text" if role == "assistant" else "input_text"
    content = [{"type": kind, "text": each} if isinstance(each, str) else each for each in parts]
    return {"type": "message", "role": role, "content": content, **more}


class Call:
    """Through the official client. `events` has all that was read."""

    def __init__(self, connection):
        self.connection = connection
        self.events = []

    def send(self, type, **fields):
        self.connection.send({"type": type, **fields})

    def read(self):
        self.events.append(validated(self.connection.recv_bytes()))
        return self.events[-1]

    def until(self, type):
        while (event := self.read())["type"] != type:
            assert event["type"] != "error", event
        return event

    def of(self, type):
        return [each for each in self.events if each["type"] == type]

    def update(self, **session):
        self.send("session.update", session=session)
        return self.until("session.updated")["session"]

    def add(self, item, **more):
        self.send("conversation.item.create", item=item, **more)
        return self.until("conversation.item.done")

    def append(self, data):
        self.send("input_audio_buffer.append", audio=encoded(data))

    def done(self):
        return self.until("response.done")["response"]

    def respond(self, *parts, **response):
        if parts:
            self.add(message(*parts))
        self.send("response.create", response=response)
        return self.done()

    def refusal(self, type, **fields):
        self.send(type, event_id="mine", **fields)
        self.send("nonsense")  # So that an event which is accepted fails the test at once.
        error = self.until("error")["error"]
        assert error["event_id"] == "mine", f"{type} was accepted: {fields!r:.200}"
        assert self.until("error")["error"]["param"] == "type"
        return error


@contextlib.contextmanager
def connected(mesh, model="gpt-realtime", key="unused", **query):
    options = {"extra_query": query, "websocket_connection_options": {"proxy": None}}
    with (
        openai_client(mesh, key) as client,
        client.realtime.connect(model=model, **options) as connection,
    ):
        yield Call(connection)


@contextlib.contextmanager
def open_microphone(call):
    """Sends 20 ms every 20 ms: of what is given to the function that this yields, or of silence."""
    frames, is_closed, size = queue.SimpleQueue(), threading.Event(), RATE // 25

    def run():
        due = time.monotonic()
        while not is_closed.wait(due - time.monotonic()):
            if callable(frame := bytes(size) if frames.empty() else frames.get()):
                frame()
            else:
                call.append(frame)
            due += 0.02

    def say(pcm, at_once=0, before_silence=None):
        """The first `at_once` seconds do not wait. The silence waits for that event."""
        cuts = [0, *range(size + 2 * round(at_once * RATE), len(pcm), size), len(pcm)]
        for start, end in itertools.pairwise(cuts):
            frames.put(pcm[start:end])
        if before_silence:
            frames.put(lambda: before_silence.wait(60))

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield say
    finally:
        is_closed.set()
        thread.join()


@contextlib.contextmanager
def overheard(address):
    """Another address for the server's WebSocket, and the frames that clients and it sent."""
    sent, received = [], []

    def forward(source, target, frames):
        with target, contextlib.suppress(ConnectionClosed):
            for frame in source:
                frames.append(frame)
                target.send(frame)

    def relay(client):
        with connect(f"ws://{address}{client.request.path}", proxy=None) as server:
            threading.Thread(target=forward, args=(server, client, received)).start()
            forward(client, server, sent)

    with serve(relay, "127.0.0.1", 0) as listener:
        threading.Thread(target=listener.serve_forever).start()
        yield f"127.0.0.1:{listener.socket.getsockname()[1]}", sent, received


def talk_over_an_answer(call, second_question, on_interruption=lambda: None):
    """Asks aloud, and asks again over the answer. Returns the second answer and its sound.

    The first answer has to be a long one.
    """
    with open_microphone(call) as say:
        say(pcm_of(QUESTION))
        first_sound = call.until("response.output_audio.delta")
        # At real-time pace, a fast machine could end the answer before the detector had this.
        # The turn must not end before `on_interruption`, however far behind this thread is.
        say(second_question, at_once=1, before_silence=(has_acted := threading.Event()))
        interruption = call.until("input_audio_buffer.speech_started")
        first = call.done()
        on_interruption()
        has_acted.set()
        later = len(call.events)
        second = call.done()
    assert (first["id"], first["status"]) == (first_sound["response_id"], "cancelled")
    assert first["status_details"] == {"type": "cancelled", "reason": "turn_detected"}
    assert not [each for each in call.events[later:] if each.get("response_id") == first["id"]]
    assert second["status"] in ("completed", "incomplete"), second
    added = [each["item"] for each in call.of("conversation.item.added")]
    assert [each["role"] for each in added[-4:]] == ["user", "assistant"] * 2
    assert added[-2]["id"] == interruption["item_id"]
    sounds = sound_of(call.events[:later]), sound_of(call.events[later:])
    assert all(np.frombuffer(each, "<i2").any() for each in sounds)
    return second, sounds[1]


def heard(**fields):
    return {"audio": {"input": fields}}


def said(**fields):
    return {"audio": {"output": fields}}


def report(call, **response):
    return json.loads(text_of(call.respond("report", output_modalities=["text"], **response)))


def nested(path, value):
    for name in reversed(path.split(".")):
        value = {name: value}
    return value
