"""Shared by the tests of cloned voices."""

import base64

import openai
import pytest

from clone_stages import digest, heard
from meshes import write_pipeline
from paths import SUPPORT

ANNA, BEN = b"RIFF of anna", b"ID3 of ben"
CLONER = {"uses": "clone_stages:cloner"}


def pipeline(folder, stages, edges=(), **more):
    folder.mkdir(exist_ok=True)
    (folder / "clone_stages.py").symlink_to(SUPPORT / "clone_stages.py")
    return write_pipeline(folder, stages, edges, **more)


def data_url(data):
    return "data:audio/wav;base64," + base64.b64encode(data).decode()


def register(api, name, recording, **more):
    sample = ("sample", recording)
    return api.audio.voices.create(name=name, audio_sample=sample, consent="c", extra_body=more)


def unregister(api, name):
    return api.delete(f"/audio/voices/{name}", cast_to=object)


def names(api, model="test"):
    listed = api.get(f"/audio/voices?model={model}", cast_to=object)
    return [each["id"] for each in listed["voices"]]


def speak(api, voice="alloy", model="test", input="Hi", **more):
    """What the stage was given."""
    fields = {"model": model, "voice": voice, "input": input, "response_format": "pcm"}
    return heard(api.audio.speech.create(**fields, extra_body=more).content)


def is_clone(given, recording, text=""):
    return (given["ref_audio"], given["ref_text"]) == (digest(recording), text)


def refusal(call, *args, **options):
    """The status, the field at fault and the message."""
    with pytest.raises(openai.APIStatusError) as caught:
        call(*args, **options)
    return caught.value.status_code, caught.value.param, caught.value.body["message"]
