"""Pipelines of upgrade_stages.py, and their callers.

    python upgrade_load.py GRPC_ADDRESS HTTP_ADDRESS CALLER...

prints a line of JSON for each answer or error, until its input ends.
"""

import asyncio
import contextlib
import http.client
import json
import os
import sys
import threading
import time

import numpy as np

from meshes import write_pipeline
from paths import SUPPORT
from stagemesh import AsyncClient, Audio, Client
from upgrade_stages import WORDS

_MOST_SECONDS = 900
_PAUSE_SECONDS = 0.1
_RATE = 24000
SPEECH, SILENCE = (Audio.from_samples(np.full(_RATE // 10, level), _RATE) for level in (0.5, 0.0))


def write_version(folder, version, detects=True, **more):
    """`hear` is the same in all versions. The edge to `say` has a transform in the even ones."""
    stages = {
        "hear": {"uses": "upgrade_stages:Hear", "output": "text"},
        "answer": {"uses": "upgrade_stages:Answer", "output": "text"},
        "say": {"uses": "upgrade_stages:Say", "output": "audio"},
        "detect": {"uses": "upgrade_stages:Detect", "output": "data", "standalone": True},
    }
    if not detects:
        del stages["detect"]
    for name, stage in stages.items():
        stage |= {"devices": "cpu", **more.get(name, {})}
        if name != "hear":
            stage["args"] = {"version": version, **stage.get("args", {})}
    edges = [
        {"from": "input", "to": "hear", "only": ["audio"]},
        {"from": "input", "to": "answer", "only": ["text", "messages"]},
        "hear answer",
        {"from": "answer", "to": "say", **({} if version % 2 else {"send": "upgrade_stages:mark"})},
    ]
    (folder := folder / f"version-{version}").mkdir()
    (folder / "upgrade_stages.py").symlink_to(SUPPORT / "upgrade_stages.py")
    return write_pipeline(folder, stages, edges)


def said_by(version):
    return f"{version}{'' if version % 2 else '+'}/{version} " * WORDS


def ask(client):
    return "".join(chunk.text for chunk in client.generate("x", outputs=["say"], timeout=60))


def take_turn(call):
    """Speaks, so that the detector has to find the turn, and returns the words of the answer."""
    call.send(SPEECH)
    words = ""
    for event in call:
        assert not event.error, event
        if event.kind == "speech_started":
            call.send(SILENCE)
        elif event.kind == "audio":
            words += event.audio.pcm.decode().rstrip() + " "
        elif event.kind == "answer_ended":
            return words
    raise AssertionError("the call ended without an error")


def _new_connections(address, _):
    def once():
        with Client(address) as client:
            return ask(client)

    return once


def _one_connection(address, _):
    client = Client(address)
    return lambda: ask(client)


def _shared_stream(address, _):
    runner, client = asyncio.Runner(), AsyncClient(address)

    async def once():
        stream = client.generate("x", outputs=["say"], timeout=60)
        return "".join([chunk.text async for chunk in stream])

    return lambda: runner.run(once())


def _http(_, address):
    """It keeps its connection until it is told not to."""
    connection = http.client.HTTPConnection(address, timeout=60)
    headers = {"Authorization": f"Bearer {os.environ.get('STAGEMESH_TOKEN', '')}"}
    headers["Content-Type"] = "application/json"
    body = {"model": "test", "messages": [{"role": "user", "content": "x"}]}

    def once():
        try:
            connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
            answer = json.loads(connection.getresponse().read())
        except OSError:
            connection.close()
            raise
        assert "choices" in answer, answer
        # Text alone comes from `answer`, without `say`.
        words = answer["choices"][0]["message"]["content"].split()
        assert words == words[:1] * WORDS, words
        return said_by(int(words[0]))

    return once


def _new_calls(address, _):
    def once():
        with Client(address) as client, client.call() as call:
            return take_turn(call)

    return once


def _long_call(address, _):
    stack = contextlib.ExitStack()
    call = stack.enter_context(stack.enter_context(Client(address)).call())
    return lambda stack=stack: take_turn(call)


def _repeat(name, stop, lock):
    once = globals()[f"_{name}"](*sys.argv[1:3])
    while not stop.wait(_PAUSE_SECONDS):
        try:
            line = {"said": once()}
        except Exception as error:
            line = {"error": f"{type(error).__name__}: {error}"}
        with lock:
            print(json.dumps({"caller": name, "at": time.time(), **line}), flush=True)
        if "error" in line and name == "long_call":
            return


if __name__ == "__main__":
    stop, lock = threading.Event(), threading.Lock()
    limit = threading.Timer(_MOST_SECONDS, os._exit, [1])
    limit.start()
    threads = [threading.Thread(target=_repeat, args=(name, stop, lock)) for name in sys.argv[3:]]
    for thread in threads:
        thread.start()
    sys.stdin.read()
    stop.set()
    for thread in threads:
        thread.join()
    os._exit(0)
